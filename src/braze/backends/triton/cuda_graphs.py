"""Capturing launches as CUDA graphs, which share one pool of scratch memory."""

import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch

_capturing = threading.Lock()  # PyTorch allows a process one capture at a time.


class GraphPool:
    """The graphs that replay on one stream.

    They run one at a time, and a graph's results are never in its pool, so in any order of replay
    they can use the same scratch memory.
    """

    def __init__(self, device: torch.device) -> None:
        # The allocator reuses a block only on the stream for which it was first taken.
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()

    def capture(self, launch: Callable[[], None]) -> torch.cuda.CUDAGraph:
        """None of the launches runs. Their kernels must have been compiled and loaded."""
        graph = torch.cuda.CUDAGraph()
        # `torch.cuda.graph` stays on its stream if a capture fails, so we restore ours ourselves.
        with _capturing, _without_collection(), torch.cuda.stream(self._stream):
            # A pool ends with its last graph, and PyTorch asserts if its handle is used again.
            holder = next(iter(self._graphs), None)
            pool = None if holder is None else holder.pool()
            # Other threads, such as a server's, may use the device meanwhile.
            with torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
                launch()
            self._graphs.add(graph)
        return graph


@cache
def pool_for(stream: torch.cuda.Stream) -> GraphPool:
    return GraphPool(stream.device)


@contextmanager
def _without_collection() -> Iterator[None]:
    """Garbage may hold an old graph, and destroying one spoils a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
