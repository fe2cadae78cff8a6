"""The kernels, each beside the few lines that launch it for an operator call."""
