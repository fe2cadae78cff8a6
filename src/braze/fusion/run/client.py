"""A device's client: it turns a queue into a schedule, through the plan store, and keeps that."""

import math
import threading
from collections import deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cache, lru_cache
from itertools import chain, islice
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
from braze.system.processes import at_fork

# A model has a few schedules for each batch size and length.
_MOST_SCHEDULED_BYTES, _OPERATION_BYTES = 96 << 20, 3 << 10
_MOST_STEPS = 1 << 13
# Builders keep state, and one may serve several clients.
_planning = threading.RLock()
at_fork(
    before=_planning.acquire, after_in_parent=_planning.release, after_in_child=_planning.release
)


class Client:
    """Plans hold for any sizes. The steps and schedules made from them hold for exact ones."""

    def __init__(self, device: torch.device, builders: Sequence[Builder]) -> None:
        self._plans = PlanStore(device.type, [*standard_builders(), *builders])
        self._steps: PrefixTrie[Step] = PrefixTrie(_MOST_STEPS)
        self._schedules: dict[Any, Schedule] = {}
        self._sizes: deque[tuple[Any, int]] = deque()  # Keys and bytes, the oldest first.
        self._scheduled_bytes = 0

    def run(
        self, queue: Queue, circumstances: Hashable, budget: CompileBudget, report: Report
    ) -> list[Any]:
        """Return the held results, at their ids. Launches depend on the `circumstances`."""
        kinds, is_unlimited = packed_kinds(queue.inputs), math.isinf(budget.seconds)
        key = queue.recipes, queue.sources, queue.held, kinds, circumstances, is_unlimited
        if (schedule := self._schedules.get(key)) is not None:
            return schedule.run(queue, budget, report)
        with _planning:
            schedule = Schedule(self._place_steps(queue, circumstances, report), queue, budget)
        results = schedule.run(queue, budget, report)
        constants = sum(each.constant_bytes for each in schedule.recordings)
        with _planning:
            self._keep(key, schedule, len(queue.recipes) * _OPERATION_BYTES + constants)
        return results

    def _keep(self, key: Any, schedule: Schedule, nbytes: int) -> None:
        if self._schedules.setdefault(key, schedule) is schedule:
            self._sizes.append((key, nbytes))
            self._scheduled_bytes += nbytes
        while self._scheduled_bytes > _MOST_SCHEDULED_BYTES and len(self._sizes) > 1:
            oldest, nbytes = self._sizes.popleft()
            self._scheduled_bytes -= nbytes
            del self._schedules[oldest]

    def _place_steps(
        self, queue: Queue, circumstances: Hashable, report: Report
    ) -> list[PlacedStep]:
        steps, operations = [], queue.operations()
        kinds = {~number: packed_kinds([each]) for number, each in enumerate(queue.inputs)}

        def words() -> Iterator[Hashable]:
            return chain([circumstances], _exact_form(operations, queue, kinds))

        while operations:
            if (step := self._steps.find(words())) is None:
                plan, is_new = self._plans.plan(operations)
                report.plans_built += is_new
                step = Step(plan, operations[: plan.length])
                self._steps.insert(list(islice(words(), 1 + plan.seen)), step)
            run, operations = operations[: len(step.operations)], operations[len(step.operations) :]
            recipes = tuple(queue.recipes[each.id] for each in run)
            steps.append(PlacedStep(step, run, recipes, outside_sources(run), queue.device))
        return steps


def _exact_form(
    operations: Sequence[Operation], queue: Queue, kinds: Mapping[int, Hashable]
) -> Iterator[Hashable]:
    """A word for each operation, which leaves out only where in a queue they stand."""
    first, outsiders = operations[0].id, dict[int, int]()
    for each in operations:
        sources = [
            source - first if source >= first else ~outsiders.setdefault(source, len(outsiders))
            for source in queue.sources[each.id]
        ]
        lifetime = None if each.last_use is None else each.last_use - first
        packed = filter(None, map(kinds.get, queue.sources[each.id]))
        yield queue.recipes[each.id].form, each.id - first, lifetime, *sources, *packed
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
