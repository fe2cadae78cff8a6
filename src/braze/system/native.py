"""What compiled kernels need of the system: a linker, OpenMP, and a few C functions."""

import contextlib
import ctypes
import functools
import sys
import time

HAS_JIT_LINK = sys.platform != "win32"
"""Whether llvmlite has JITLink. On Windows it has only the older linker."""

THREAD_CLOCK_ID: int = getattr(time, "CLOCK_THREAD_CPUTIME_ID", 0)


def address_of(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0


def openmp_of(extension: str) -> ctypes.CDLL:
    """A library that has the OpenMP entry points which a loaded extension uses, if it uses any."""
    if sys.platform == "win32":
        with contextlib.suppress(OSError):  # A bare name finds the copy that is loaded.
            return ctypes.CDLL("libiomp5md.dll")
    # Except on Windows, a handle also finds the symbols of the libraries that it depends on.
    return ctypes.CDLL(extension)


@functools.cache
def scheduler_calls() -> tuple[int, ...]:
    """The addresses of `timespec_get`, `sched_yield` and `clock_gettime`, or of their likes.

    The last is 0 on Windows, which counts a thread's time only in ticks of 16 ms.
    """
    if sys.platform == "win32":
        clock = address_of(ctypes.CDLL("ucrtbase"), "_timespec64_get")
        return clock, address_of(ctypes.CDLL("kernel32"), "SwitchToThread"), 0
    libc = ctypes.CDLL(None)
    names = "timespec_get", "sched_yield", "clock_gettime"
    return tuple(address_of(libc, name) for name in names)
