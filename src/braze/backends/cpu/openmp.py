"""PyTorch's own OpenMP pool. A second pool that spins would stall both for milliseconds."""

import ctypes
import os
from functools import cache

import torch

from braze.errors import warn_once
from braze.system.native import address_of, openmp_of
from braze.system.processes import at_fork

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
        if self.body_parameters == 3:
            self._caller = library["__kmpc_global_thread_num"]
            self._ask_for = library["__kmpc_push_num_threads"]
            self._fork = library["__kmpc_fork_call"]
            # The job is a variadic argument, which Apple's Arm passes apart from these.
            self._fork.argtypes = [ctypes.c_void_p, ctypes.c_int32, ctypes.c_void_p]

    def run(self, body: int, job: int, threads: int) -> None:
        """Call `body` on up to `threads` threads, this one among them, without the GIL."""
        library, function, argument = self._library, ctypes.c_void_p(body), ctypes.c_void_p(job)
        if not self.usable:
            _Body(body)(argument)
        elif self.body_parameters == 1:
            library.GOMP_parallel(function, argument, threads, 0)
        else:
            self._ask_for(None, self._caller(None), threads)
            self._fork(None, 1, function, argument)

    def before_fork(self) -> None:
        """Let the workers go, or a child would wait forever for threads that it does not have."""
        if hasattr(self._library, "omp_pause_resource_all"):
            self._library.omp_pause_resource_all(_PAUSE_SOFT)

    def after_fork_in_child(self) -> None:
        # LLVM's and Intel's keep their paused workers, and must be reset. scikit-learn stops that.
        resets = os.environ.get("KMP_INIT_AT_FORK", "1").lower() in ("1", "true", "on", "yes")
        if not hasattr(self._library, "omp_pause_resource_all"):
            cause = "this OpenMP cannot survive a fork"
        elif hasattr(self._library, "__kmpc_fork_call") and not resets:
            cause = "with KMP_INIT_AT_FORK off, this OpenMP cannot survive a fork"
        else:
            return
        self.usable, self.queries, self.body_parameters = False, [0, 0], 1
        warn_once(f"{cause}, so the child's kernels run on one thread")


def _library() -> ctypes.CDLL:
    return openmp_of(torch._C.__file__)


@cache
def pool() -> Pool:
    """The OpenMP runtime that PyTorch has loaded."""
    found = Pool(_library())
    if not found.usable:
        warn_once("this build of PyTorch has no OpenMP, so Braze's kernels run on one thread")
    else:
        at_fork(before=found.before_fork, after_in_child=found.after_fork_in_child)
    return found
