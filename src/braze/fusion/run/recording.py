"""A step's launches, taken down in a dry run so that they can be replayed at any addresses."""

import sys
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from braze.backends.base import PackedWeight
from braze.backends.cpu.relocation import Relocatable, relocatable
from braze.fusion import layout
from braze.fusion.frame import Frame, Source
from braze.fusion.report import Report
from braze.fusion.run.queue import Queue
from braze.fusion.run.step import PlacedStep
from braze.runtime.graph import dry_run


@dataclass(frozen=True, eq=False)
class Recording:
    """Its buffers are its scratch memory, the results of operations `written`, and its inputs."""

    launches: list[Relocatable]
    scratch_bytes: list[int]
    written: list[int]
    counts: Report

    @property
    def constant_bytes(self) -> int:
        """The memory that it keeps alive."""
        return sum(storage.nbytes() for x in self.launches for storage in x.launch.storages)


class Packing(NamedTuple):
    """A packed weight's buffers, and all else about it that a launch can depend on."""

    buffers: list[Tensor]
    kind: Hashable


_packings: WeakKeyDictionary[PackedWeight, Packing] = WeakKeyDictionary()


def packing_of(weight: PackedWeight) -> Packing:
    if (known := _packings.get(weight)) is None:
        fields = vars(weight).values()
        facts = [layout.layout_of(x) if isinstance(x, Tensor) else x for x in fields]
        kind = sys.intern(repr(facts))
        known = _packings[weight] = Packing([x for x in fields if isinstance(x, Tensor)], kind)
    return known


def packed_kinds(sources: Sequence[Source]) -> tuple[Hashable, ...]:
    return tuple([packing_of(each).kind for each in sources if not isinstance(each, Tensor)])


def record(placed: PlacedStep, queue: Queue) -> Recording | None:
    """None if some of the step's work is done on the host. It may raise `OverBudget`."""
    step = placed.step
    if not step.is_replayable or queue.device.type != "cpu":
        return None
    recording: Recording | None = step.recordings.get(placed.recipes) or _dry_run(placed, queue)
    if recording is None:
        step.is_replayable = False
    else:
        step.recordings[placed.recipes] = recording
    return recording


def _dry_run(placed: PlacedStep, queue: Queue) -> Recording | None:
    inputs = [_stand_in(source, queue) for source in placed.sources]
    frame, counts = Frame(placed.recipes, inputs, queue.device), Report()
    with dry_run() as steps:
        placed.step.run(frame, counts)
    buffers = [*frame.scratches, *frame.results.values()]
    for each in inputs:
        buffers += packing_of(each).buffers if isinstance(each, PackedWeight) else [each]
    if (launches := relocatable(steps, buffers)) is None:
        return None
    return Recording(launches, [x.nbytes for x in frame.scratches], list(frame.results), counts)


def _stand_in(source: int, queue: Queue) -> Source:
    """A storage of its own tells a launch's pointers apart, even where inputs share memory."""
    if source >= 0:
        return layout.allocate(queue.recipes[source].form.result, queue.device)
    real = queue.inputs[~source]
    if isinstance(real, PackedWeight):
        return real
    # The same memory, since a kernel may tune itself on its weights.
    storage = real.untyped_storage()[:]
    return torch.empty(0, dtype=real.dtype, device=queue.device).set_(
        storage, real.storage_offset(), real.shape, real.stride()
    )
