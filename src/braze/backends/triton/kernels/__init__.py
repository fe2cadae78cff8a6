"""The kernels, each beside the function that works out its launch."""
