"""Where a model comes from: names in, configs and tensors out."""
