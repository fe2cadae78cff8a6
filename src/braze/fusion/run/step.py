"""A plan prepared for exact sizes. It serves every place where those recur, as in each layer."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch

from braze.errors import StateError
from braze.fusion.build.base import RunBuilder
from braze.fusion.build.repeat import Repeated
from braze.fusion.frame import Frame, run_all_eagerly
from braze.fusion.operation import Operand, Operation
from braze.fusion.plan.protocol import traffic_saved
from braze.fusion.plan.store import Plan
from braze.fusion.report import Report
from braze.fusion.rules.recipes import Recipe


class Step:
    """Its operations are numbered from 0, and what they read from outside from -1 down.

    It holds for one device, settings and number of threads, and one kind of each packed weight.
    """

    def __init__(self, plan: Plan, operations: Sequence[Operation]) -> None:
        self.operations = _renumbered(operations)
        self.launch: Callable[[Frame], None] | None = None
        if plan.optimization is not None:
            self.launch = plan.optimization.prepare(self.operations)
        self.results = [each.id for each in self.operations if each.last_use is None]
        self.is_built_in = isinstance(plan.builder, RunBuilder)
        self.is_minor = isinstance(plan.builder, RunBuilder) and plan.builder.is_minor(operations)
        """Whether it gains nothing alone, and is fused only to join the launches around it."""
        self.seconds_saved: float | None = None
        """Against PyTorch, once that has been measured."""
        self.is_slower = False
        self.is_replayable = isinstance(self.launch, Repeated)
        """Until it is found to work on the host, or faults."""
        self.may_fault = isinstance(self.launch, Repeated) and self.launch.may_fault
        self.recordings: WeakValueDictionary[tuple[Recipe, ...], Any] = WeakValueDictionary()
        """One for each set of scalars, for as long as a schedule uses it."""
        name = "" if plan.builder is None else plan.builder.name
        self._label = name, tuple(each.name for each in operations)
        self._bytes_saved = traffic_saved(operations)

    def run(self, frame: Frame, report: Report) -> None:
        assert self.launch is not None
        self.launch(frame)
        if not all(id in frame.results for id in self.results):
            raise StateError(f"an optimization of {self._label[0]} left out a needed result")
        self._count(frame, report)

    def run_eagerly(self, frame: Frame, report: Report, reason: str | None = None) -> None:
        run_all_eagerly(self.operations, frame)
        for each in self.operations:
            usual = "nothing next to it fuses" if each.is_large else "its tensors are small"
            report.unfused[each.name, reason or usual] += 1

    def _count(self, frame: Frame, report: Report) -> None:
        if frame.eager_count == len(self.operations):
            for name in self._label[1]:
                report.unfused[name, f"the {self._label[0]} builder left it to PyTorch"] += 1
            return
        temporaries = (self.operations[id] for id in frame.results if id not in self.results)
        written = sum(each.result.nbytes for each in temporaries)
        report.fused[self._label] += 1
        report.fused_ops += len(self.operations) - frame.eager_count
        report.kernels += frame.launches or 1
        report.bytes_saved += max(self._bytes_saved - 2 * written, 0)


class PlacedStep(NamedTuple):
    """A step in one queue: the `operations` that it stands for there, and its inputs' sources."""

    step: Step
    operations: Sequence[Operation]
    recipes: tuple[Recipe, ...]
    sources: tuple[int, ...]
    device: torch.device

    def frame(self, values: list[Any]) -> Frame:
        return Frame(self.recipes, [values[source] for source in self.sources], self.device)

    def keep(self, frame: Frame, values: list[Any]) -> None:
        for id in self.step.results:
            values[self.operations[id].id] = frame.results[id]


def outside_sources(operations: Sequence[Operation]) -> tuple[int, ...]:
    """What the operations read but do not make, in the order of first use."""
    first = operations[0].id
    sources = (source for each in operations for source, _ in each.operands if source < first)
    return tuple(dict.fromkeys(sources))


def _renumbered(operations: Sequence[Operation]) -> list[Operation]:
    ids: dict[int | None, int] = {each.id: id for id, each in enumerate(operations)}
    sources = ids | {source: ~n for n, source in enumerate(outside_sources(operations))}
    return [
        replace(
            each,
            id=ids[each.id],
            operands=tuple(Operand(sources[source], place) for source, place in each.operands),
            last_use=ids.get(each.last_use),
        )
        for each in operations
    ]
