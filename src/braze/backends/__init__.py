"""The code that carries out operators: one package per kind of device, and the reference."""
