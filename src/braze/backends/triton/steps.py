"""This backend's steps of a launch graph. On CUDA, a run of them replays as one CUDA graph."""

import ctypes
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from itertools import groupby
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from braze.backends.triton.cuda_graphs import pool_for
from braze.errors import BrazeError, StateError, warn_once
from braze.runtime.graph import Step, active_profile, is_recording
from braze.runtime.memory import is_out_of_memory

_MOVED = "a tensor was resized after its launch graph was recorded; record the graph again"
_NO_ROOM = "it is out of memory. Free some there; for an LLM, lower kv_cache_tokens"
_REPLAYS_UNTIL_RETRY = 1000  # An attempt waits for the device, and empties the allocator's cache.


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


class BlasStep(DeviceStep):
    """Stays out of CUDA graphs, which would keep the address of the library's workspace.

    PyTorch frees that whenever a graph of the same stream ends, and whenever Inductor captures.
    """

    @classmethod
    def join(cls, steps: Sequence[Self]) -> Sequence[Step]:
        return steps


class CudaGraph(Step):
    """Captured at its first replay on a stream: many recordings are never replayed."""

    def __init__(self, steps: Sequence[DeviceStep]) -> None:
        self._steps, self._device = steps, steps[0].device
        self._graphs: dict[torch.cuda.Stream, torch.cuda.CUDAGraph] = {}
        self._replays_until_retry = 0
        storages = (tensor.untyped_storage() for step in steps for tensor in step.tensors)
        self._storages = {storage.data_ptr(): storage for storage in storages}

    def run(self, status: ctypes.c_int32 | None = None) -> None:
        if any(storage.data_ptr() != address for address, storage in self._storages.items()):
            raise StateError(_MOVED)
        with torch.inference_mode(), _running_on(self._device):
            if active_profile() is None and (graph := self._captured()) is not None:
                graph.replay()
            else:
                self._launch()

    def _launch(self) -> None:
        for step in self._steps:
            step.run()

    def _captured(self) -> torch.cuda.CUDAGraph | None:
        """None after a failure. A capture runs no kernel, so the steps can still run."""
        if torch.cuda.is_current_stream_capturing():  # The caller's own graph takes the launches.
            return None
        stream = torch.cuda.current_stream(self._device)
        if self._replays_until_retry:
            self._replays_until_retry -= 1
        elif stream not in self._graphs:
            try:
                self._graphs[stream] = pool_for(stream).capture(self._launch)
            except BrazeError:
                raise
            except RuntimeError as error:  # Also if another thread waits for the whole device.
                self._replays_until_retry = _REPLAYS_UNTIL_RETRY
                reason = _NO_ROOM if is_out_of_memory(error) else str(error).partition("\n")[0]
                warn_once(
                    f"a CUDA graph could not be captured on {self._device}, so its kernels are "
                    f"launched one by one, which is slower: {reason}"
                )
        return self._graphs.get(stream)


def _running_on(device: torch.device) -> AbstractContextManager[Any]:
    """Triton launches on the current device. Its interpreter would warn of masked lanes' NaN."""
    if device.type == "cpu":
        return np.errstate(all="ignore")
    context: AbstractContextManager[Any] = torch.get_device_module(device).device(device.index)
    return context
