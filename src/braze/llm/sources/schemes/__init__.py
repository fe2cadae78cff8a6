"""Quantised safetensors: what a config says of them, and how each library lays a layer out."""
