"""The CPU backend: kernels written in Python, and compiled in-process by LLVM."""

from braze.backends.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
