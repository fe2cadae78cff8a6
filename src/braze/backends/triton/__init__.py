"""GPU kernels, written in Triton."""

from braze.backends.triton.backend import TritonBackend

__all__ = ["TritonBackend"]
