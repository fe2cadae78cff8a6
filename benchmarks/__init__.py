"""Braze against its peers. Run each benchmark from the repository root, with `python -m`."""
