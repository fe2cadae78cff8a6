"""A device's client: it turns a queue into steps, through the plan store, and runs them."""

import threading
from collections.abc import Callable, Hashable, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from braze.errors import StateError
from braze.fusion.build import standard_builders
from braze.fusion.frame import Frame
from braze.fusion.operation import Operand, Operation
from braze.fusion.plan.protocol import Builder, traffic_saved
from braze.fusion.plan.store import PlanStore
from braze.fusion.report import Report
from braze.fusion.rules.recipes import Recipe
from braze.ops import dispatch

_MOST_SCHEDULES = 256
# Builders keep state, and one may serve several clients.
_planning = threading.RLock()


class Queue(NamedTuple):
    """Each operation's recipe and its operands' sources, and the ids that the program holds."""

    recipes: Sequence[Recipe]
    sources: Sequence[tuple[int, ...]]
    inputs: Sequence[Tensor]
    held: frozenset[int]

    def operations(self) -> list[Operation]:
        """Those whose results are held, or lead to one that is."""
        last_uses: dict[int, int | None] = dict.fromkeys(self.held)
        needed = []
        for id in reversed(range(len(self.recipes))):
            if id in last_uses:
                form = self.recipes[id].form
                operands = tuple(map(Operand, self.sources[id], form.layouts))
                needed.append(
                    Operation(**vars(form), id=id, operands=operands, last_use=last_uses[id])
                )
                for source in self.sources[id]:
                    last_uses.setdefault(source, id)
        return needed[::-1]


class _Step:
    """A run of operations, and what carries it out."""

    def __init__(
        self,
        operations: Sequence[Operation],
        builder: Builder | None,
        launch: Callable[[Frame], None] | None,
        spent: Sequence[Operation],
    ) -> None:
        self._operations, self._launch, self._spent = operations, launch, spent
        self._label = "" if builder is None else builder.name, tuple(x.name for x in operations)
        self._results = [each.id for each in operations if each.outlives(operations[-1])]
        self._temporaries = [each for each in operations if each.id not in self._results]
        self._bytes_saved = traffic_saved(operations)

    def __len__(self) -> int:
        return len(self._operations)

    def run(self, frame: Frame, report: Report) -> None:
        if self._launch is None:
            (operation,) = self._operations
            frame.run_eagerly(operation)
            reason = "nothing next to it fuses" if operation.is_large else "its tensors are small"
            report.unfused[operation.name, reason] += 1
        else:
            frame.launches = frame.replayed = 0
            self._launch(frame)
            if not all(id in frame.sources for id in self._results):
                raise StateError(f"an optimization of {self._label[0]} left out a needed result")
            self._count(frame, report)
        for operation in self._spent:
            frame.release(operation)

    def _count(self, frame: Frame, report: Report) -> None:
        if frame.replayed == len(self._operations):
            for name in self._label[1]:
                report.unfused[name, f"the {self._label[0]} builder left it to PyTorch"] += 1
            return
        written = sum(x.result.nbytes for x in self._temporaries if x.id in frame.sources)
        report.fused[self._label] += 1
        report.fused_ops += len(self._operations) - frame.replayed
        report.kernels += frame.launches or 1
        report.bytes_saved += max(self._bytes_saved - 2 * written, 0)


class Client:
    """Plans hold for any sizes. The steps made from them for one set of sizes are kept too."""

    def __init__(self, device: torch.device, builders: Sequence[Builder]) -> None:
        self._device = device
        self._plans = PlanStore(device.type, [*standard_builders(), *builders])
        self._schedules: dict[Hashable, list[_Step]] = {}

    def run(self, queue: Queue, report: Report) -> dict[int, Tensor]:
        """Return the held results, by id."""
        key = tuple([each.form for each in queue.recipes]), tuple(queue.sources), queue.held
        steps = self._schedules.get(key)
        if steps is None:
            with _planning:
                steps = self._schedule(queue.operations(), report)
                if len(self._schedules) >= _MOST_SCHEDULES:
                    del self._schedules[next(iter(self._schedules))]
                self._schedules[key] = steps
        frame = Frame(queue.recipes, queue.inputs, self._device)
        for step in steps:
            step.run(frame, report)
        frame.flush()
        report.dropped_ops += len(queue.recipes) - sum(map(len, steps))
        return frame.sources

    def run_eagerly(self, queue: Queue) -> dict[int, Tensor]:
        """The same results, from PyTorch alone."""
        frame, operations = Frame(queue.recipes, queue.inputs, self._device), queue.operations()
        for operation in operations:
            spent = [each for each in operations if each.last_use == operation.id]
            _Step([operation], None, None, spent).run(frame, Report())
        return frame.sources

    def _schedule(self, operations: Sequence[Operation], report: Report) -> list[_Step]:
        steps, done = [], 0
        while done < len(operations):
            plan, is_new = self._plans.plan(operations[done:])
            report.plans_built += is_new
            run = operations[done : done + plan.length]
            done += plan.length
            ids = {each.id for each in run}
            spent = [each for each in operations[:done] if each.last_use in ids]
            launch = None if plan.optimization is None else plan.optimization.prepare(run)
            steps.append(_Step(run, plan.builder, launch, spent))
        return steps


class _Identities(tuple[Builder, ...]):
    """Builders as a key, whatever their own idea of equality."""

    def __hash__(self) -> int:
        return hash(tuple(map(id, self)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identities) and [*map(id, self)] == [*map(id, other)]


_client = lru_cache(maxsize=32)(Client)


def client_for(device: torch.device, builders: Sequence[Builder]) -> Client:
    return _client(device, _Identities(builders))


@cache
def can_fuse_on(device: torch.device, backend: str) -> bool:
    """The reference gains nothing, so it runs fused programs only if it is asked for by name."""
    if device.type == "meta":
        return False
    return backend == "reference" or dispatch.backend_for(device).name != "reference"
