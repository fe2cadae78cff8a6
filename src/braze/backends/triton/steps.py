"""This backend's steps of a launch graph. On CUDA, a run of them replays as one CUDA graph."""

import ctypes
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from itertools import groupby
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from braze.errors import StateError
from braze.runtime.graph import Step, active_profile, is_recording

_MOVED = "a tensor was resized after its launch graph was recorded; record the graph again"
_capturing = threading.Lock()  # PyTorch allows a process one capture at a time.


class DeviceStep(Step):
    """One operator's launches. `work` allocates its own scratch, so a graph holds none."""

    def __init__(self, name: str, work: Callable[[], None], tensors: Sequence[Tensor]) -> None:
        self.name, self.work, self.tensors = name, work, tensors
        self.device = tensors[0].device
        self._layouts = self._current_layouts() if is_recording() else None

    def run(self, status: ctypes.c_int32 | None = None) -> None:
        if self._layouts is not None and self._current_layouts() != self._layouts:
            raise StateError(_MOVED)
        with torch.inference_mode(), _running_on(self.device):
            if (times := active_profile()) is None:
                self.work()
                return
            module = torch.get_device_module(self.device)
            module.synchronize()
            start = time.perf_counter()
            self.work()
            module.synchronize()
            times[self.name] += time.perf_counter() - start

    @classmethod
    def join(cls, steps: Sequence[Self]) -> Sequence[Step]:
        joined: list[Step] = []
        for device, group in groupby(steps, key=lambda step: step.device):
            run = list(group)
            joined += [CudaGraph(run)] if device.type == "cuda" else run
        return joined

    def _current_layouts(self) -> list[object]:
        return [(x.data_ptr(), x.shape, x.untyped_storage().nbytes()) for x in self.tensors]


class CudaGraph(Step):
    """Captured at its first replay: many recordings are never replayed."""

    def __init__(self, steps: Sequence[DeviceStep]) -> None:
        self._steps = steps
        self._graph: torch.cuda.CUDAGraph | None = None
        storages = (tensor.untyped_storage() for step in steps for tensor in step.tensors)
        self._storages = {storage.data_ptr(): storage for storage in storages}

    def run(self, status: ctypes.c_int32 | None = None) -> None:
        if active_profile() is not None:
            for step in self._steps:
                step.run()
            return
        if any(storage.data_ptr() != address for address, storage in self._storages.items()):
            raise StateError(_MOVED)
        with _running_on(self._steps[0].device):
            if self._graph is None:
                self._graph = self._capture()
            self._graph.replay()

    def _capture(self) -> torch.cuda.CUDAGraph:
        """Every kernel was compiled and loaded while recording. Capturing runs none of them."""
        graph, device = torch.cuda.CUDAGraph(), self._steps[0].device
        with _capturing:
            stream = _capture_stream(device)
            _start_blas(stream, device)
            # Other threads, such as a server's, may use the device meanwhile.
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                for step in self._steps:
                    step.run()
        return graph


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One a device, since BLAS keeps a workspace of many megabytes for each stream."""
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


def _start_blas(stream: torch.cuda.Stream, device: torch.device) -> None:
    """A thread's first product sets BLAS up, which a capture forbids. Another may have recorded."""
    with torch.cuda.stream(stream):
        square = torch.zeros(16, 16, dtype=torch.float16, device=device)
        torch.mm(square, square)


def _running_on(device: torch.device) -> AbstractContextManager[Any]:
    """Triton launches on the current device. Its interpreter would warn of masked lanes' NaN."""
    if device.type == "cpu":
        return np.errstate(all="ignore")
    context: AbstractContextManager[Any] = torch.get_device_module(device).device(device.index)
    return context
