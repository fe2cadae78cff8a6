"""What the processor can do at best, measured when asked, to compare kernels' speeds with."""

from braze.backends.cpu.kernels.limits import memory_bandwidth, peak_arithmetic

__all__ = ["memory_bandwidth", "peak_arithmetic"]
