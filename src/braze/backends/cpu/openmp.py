"""PyTorch's own OpenMP pool. A second pool that spins would stall both for milliseconds."""

import ctypes
import os
import sys
from functools import cache
from pathlib import Path

import torch

from braze.errors import warn_once

_PAUSE_SOFT = 1
_Body = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class Pool:
    """Runs a function on a team of threads, through libgomp's entry point or LLVM's."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        self.usable = any(hasattr(library, name) for name in ("GOMP_parallel", "__kmpc_fork_call"))
        # LLVM's entry point passes the job after two thread ids.
        self.body_parameters = 3 if self.usable and not hasattr(library, "GOMP_parallel") else 1
        names = ("omp_get_thread_num", "omp_get_num_threads")
        self.queries = [address_of(library, name) if self.usable else 0 for name in names]

    def run(self, body: int, job: int, threads: int) -> None:
        """Call `body` on up to `threads` threads, this one among them, without the GIL."""
        library, function, argument = self._library, ctypes.c_void_p(body), ctypes.c_void_p(job)
        if not self.usable:
            _Body(body)(argument)
        elif self.body_parameters == 1:
            library.GOMP_parallel(function, argument, threads, 0)
        else:
            caller = library["__kmpc_global_thread_num"](None)
            library["__kmpc_push_num_threads"](None, caller, threads)
            library["__kmpc_fork_call"](None, 1, function, argument)

    def before_fork(self) -> None:
        """Let the workers go, or a child would wait forever for threads that it does not have."""
        if hasattr(self._library, "omp_pause_resource_all"):
            self._library.omp_pause_resource_all(_PAUSE_SOFT)

    def after_fork_in_child(self) -> None:
        if not hasattr(self._library, "omp_pause_resource_all"):
            warn_once("this OpenMP cannot survive a fork, so the child's kernels run on one thread")
            self.usable, self.queries = False, [0, 0]


def address_of(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0


def _library() -> ctypes.CDLL:
    if sys.platform == "win32":
        return ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libiomp5md.dll"))
    # A library's handle also finds the symbols of the libraries that it depends on.
    return ctypes.CDLL(torch._C.__file__)


@cache
def pool() -> Pool:
    """The OpenMP runtime that PyTorch has loaded."""
    found = Pool(_library())
    if not found.usable:
        warn_once("this build of PyTorch has no OpenMP, so Braze's kernels run on one thread")
    elif hasattr(os, "register_at_fork"):
        os.register_at_fork(before=found.before_fork, after_in_child=found.after_fork_in_child)
    return found
