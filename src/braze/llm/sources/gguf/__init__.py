"""GGUF, llama.cpp's format: a model's config, vocabulary and weights in one file or a few."""
