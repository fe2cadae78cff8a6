"""A device's client: it turns a queue into a schedule, through the plan store, and keeps that."""

import math
import threading
from collections.abc import Hashable, Iterator, Sequence
from functools import cache, lru_cache
from itertools import islice
from typing import Any

import torch

from braze.fusion.build import standard_builders
from braze.fusion.operation import Operation
from braze.fusion.plan.protocol import Builder
from braze.fusion.plan.store import PlanStore
from braze.fusion.plan.trie import PrefixTrie
from braze.fusion.report import Report
from braze.fusion.run.queue import Queue
from braze.fusion.run.recording import packed_kinds
from braze.fusion.run.schedule import Schedule
from braze.fusion.run.step import PlacedStep, Step, outside_sources
from braze.ops import dispatch
from braze.runtime.compiles import CompileBudget

# A model has a few schedules for each batch size and length, and each operation takes about 3 KB.
_MOST_SCHEDULED_OPERATIONS = 1 << 15
_MOST_STEPS = 1 << 13
# Builders keep state, and one may serve several clients.
_planning = threading.RLock()


class Client:
    """Plans hold for any sizes. The steps and schedules made from them hold for exact ones."""

    def __init__(self, device: torch.device, builders: Sequence[Builder]) -> None:
        self._plans = PlanStore(device.type, [*standard_builders(), *builders])
        self._steps: PrefixTrie[Step] = PrefixTrie(_MOST_STEPS)
        self._schedules: dict[Any, Schedule] = {}
        self._scheduled_operations = 0

    def run(
        self, queue: Queue, circumstances: Hashable, budget: CompileBudget, report: Report
    ) -> list[Any]:
        """Return the held results, at their ids. Launches depend on the `circumstances`."""
        kinds, is_unlimited = packed_kinds(queue.inputs), math.isinf(budget.seconds)
        key = queue.recipes, queue.sources, queue.held, kinds, circumstances, is_unlimited
        schedule = self._schedules.get(key)
        if schedule is None:
            with _planning:
                schedule = Schedule(self._place_steps(queue, report), queue, circumstances, budget)
                self._keep(key, schedule)
        return schedule.run(queue, budget, report)

    def _keep(self, key: Any, schedule: Schedule) -> None:
        if self._schedules.setdefault(key, schedule) is schedule:
            self._scheduled_operations += len(key[0])
        while self._scheduled_operations > _MOST_SCHEDULED_OPERATIONS:
            oldest = next(iter(self._schedules))
            del self._schedules[oldest]
            self._scheduled_operations -= len(oldest[0])

    def _place_steps(self, queue: Queue, report: Report) -> list[PlacedStep]:
        steps, operations = [], queue.operations()
        while operations:
            step = self._steps.find(_exact_form(operations, queue))
            if step is None:
                plan, is_new = self._plans.plan(operations)
                report.plans_built += is_new
                step = Step(plan, operations[: plan.length])
                self._steps.insert(list(islice(_exact_form(operations, queue), plan.seen)), step)
            run, operations = operations[: len(step.operations)], operations[len(step.operations) :]
            recipes = tuple(queue.recipes[each.id] for each in run)
            steps.append(PlacedStep(step, run, recipes, outside_sources(run), queue.device))
        return steps


def _exact_form(operations: Sequence[Operation], queue: Queue) -> Iterator[Hashable]:
    """A word for each operation, which leaves out only where in a queue they stand."""
    first, outsiders = operations[0].id, dict[int, int]()
    for each in operations:
        sources = [
            source - first if source >= first else ~outsiders.setdefault(source, len(outsiders))
            for source in queue.sources[each.id]
        ]
        lifetime = None if each.last_use is None else each.last_use - first
        yield queue.recipes[each.id].form, each.id - first, lifetime, *sources
    yield None


class _Identities(tuple[Builder, ...]):
    """Builders as a key, whatever their own idea of equality."""

    def __hash__(self) -> int:
        return hash(tuple(map(id, self)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identities) and [*map(id, self)] == [*map(id, other)]


_client = lru_cache(maxsize=32)(Client)


def client_for(device: torch.device, builders: Sequence[Builder]) -> Client:
    return _client(device, _Identities(builders) if builders else ())


@cache
def can_fuse_on(device: torch.device, backend: str) -> bool:
    """The reference gains nothing, so it runs fused programs only if it is asked for by name."""
    if device.type == "meta":
        return False
    return backend == "reference" or dispatch.backend_for(device).name != "reference"
