"""Consecutive recorded steps as one native call, with the memory between them planned once."""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from braze.backends.base import PackedWeight
from braze.backends.cpu.relocation import Pointer, Relocatable, RelocatableSegment
from braze.errors import ArgumentError
from braze.fusion import layout
from braze.fusion.layout import Layout
from braze.fusion.report import Report
from braze.fusion.run.queue import Queue
from braze.fusion.run.recording import Recording, packing_of
from braze.fusion.run.step import PlacedStep, outside_sources
from braze.runtime.arithmetic import round_up
from braze.runtime.compiles import CompileBudget
from braze.runtime.memory import allocate

_ALIGNMENT = 128
# A thread keeps this much between replays, since fresh pages cost more than most kernels.
_MOST_KEPT_BYTES = 1 << 27
_CPU = torch.device("cpu")


class _Arena(threading.local):
    kept: Tensor | None = None

    def reserve(self, nbytes: int) -> Tensor:
        if nbytes > _MOST_KEPT_BYTES:
            return allocate((nbytes,), torch.uint8)
        if self.kept is None or self.kept.nbytes < nbytes:
            self.kept = allocate((1 << nbytes.bit_length(),), torch.uint8)
        return self.kept


_arena = _Arena()


class _ArenaPlan:
    """Gives each temporary the lowest offset that is free for as long as it lives."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._live: list[tuple[int, int, int]] = []  # Start, stop and last use, by start.

    def place(self, nbytes: int, last_use: int) -> int:
        nbytes, offset = round_up(nbytes, _ALIGNMENT), 0
        for start, stop, _ in self._live:
            if offset + nbytes <= start:
                break
            offset = stop
        self._live = sorted([*self._live, (offset, offset + nbytes, last_use)])
        self.nbytes = max(self.nbytes, offset + nbytes)
        return offset

    def free_through(self, id: int) -> None:
        self._live = [each for each in self._live if each[2] > id]


class Replay:
    """Its buffers are the arena, then its inputs, then the results that outlive it."""

    def __init__(self, steps: Sequence[tuple[PlacedStep, Recording]], queue: Queue) -> None:
        operations = [each for placed, _ in steps for each in placed.operations]
        self._inputs: list[tuple[int, list[int]]] = []  # Each source, and its buffers' sizes.
        self._outputs: list[tuple[int, Layout]] = []
        self._counts = Report()
        homes: dict[int, list[tuple[int, int]]] = {}  # By source: buffers, and offsets in them.
        count = 1
        for source in outside_sources(operations):
            sizes = [each.extent for each in _buffer_layouts(source, queue)]
            self._inputs.append((source, sizes))
            homes[source] = [(count + number, 0) for number in range(len(sizes))]
            count += len(sizes)

        arena, launches = _ArenaPlan(), []
        for placed, recording in steps:
            written = [placed.operations[id] for id in recording.written]
            for each in written:
                if each.last_use is None or each.outlives(operations[-1]):
                    homes[each.id] = [(count + len(self._outputs), 0)]
                    self._outputs.append((each.id, each.result))
                else:
                    homes[each.id] = [(0, arena.place(each.result.extent, each.last_use))]
            scratch = [(0, arena.place(nbytes, last_use=0)) for nbytes in recording.scratch_bytes]
            arena.free_through(placed.operations[-1].id)
            sources = (*(each.id for each in written), *placed.sources)
            buffers = scratch + [home for source in sources for home in homes[source]]
            launches += [_moved(each, buffers) for each in recording.launches]
            self._counts.include(recording.counts)
            self._counts.seconds_saved += placed.step.seconds_saved or 0
        self._segment, self._arena_bytes = RelocatableSegment(launches), arena.nbytes

    def run(self, values: list[Any], report: Report, budget: CompileBudget) -> None:
        arena = _arena.reserve(self._arena_bytes)
        addresses = [arena.data_ptr()]
        for source, sizes in self._inputs:
            value = values[source]
            if isinstance(value, Tensor):  # The stream has checked that its memory is all there.
                addresses.append(value.data_ptr())
            else:
                addresses += map(_address, packing_of(value).buffers, sizes)
        for id, place in self._outputs:
            values[id] = result = layout.allocate(place, _CPU)
            addresses.append(result.data_ptr())
        self._segment.run(addresses)
        report.include(self._counts)


def _buffer_layouts(source: int, queue: Queue) -> list[Layout]:
    if source >= 0:
        return [queue.recipes[source].form.result]
    value = queue.inputs[~source]
    buffers = packing_of(value).buffers if isinstance(value, PackedWeight) else [value]
    return [layout.layout_of(each) for each in buffers]


def _moved(launch: Relocatable, buffers: Sequence[tuple[int, int]]) -> Relocatable:
    pointers = [
        Pointer(word, buffers[buffer][0], buffers[buffer][1] + offset)
        for word, buffer, offset in launch.pointers
    ]
    return Relocatable(launch.launch, pointers)


def _address(tensor: Tensor, nbytes: int) -> int:
    """A storage can be shrunk, or freed, under the tensors that view it."""
    address, storage = tensor.data_ptr(), tensor.untyped_storage()
    if address + nbytes > storage.data_ptr() + storage.nbytes():
        raise ArgumentError(f"a tensor of shape {list(tensor.shape)} has lost its memory")
    return address
