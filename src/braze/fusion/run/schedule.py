"""How one queue runs: which of its steps are replayed together, and which are left to PyTorch."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import groupby
from typing import Any, NamedTuple

from braze.errors import ArgumentError
from braze.fusion.report import Report
from braze.fusion.run.parts import Eager, Launched, Part, Trial, Uncompiled
from braze.fusion.run.queue import Queue
from braze.fusion.run.recording import Recording, packed_kinds, record
from braze.fusion.run.replay import Replay
from braze.fusion.run.step import PlacedStep, Step
from braze.runtime.compiles import CompileBudget, OverBudget

# A trial costs an eager run, so it waits for a later block to need the queue, or for this many.
_RUNS_BEFORE_TRIAL = 64


class Arrangement(NamedTuple):
    """Each part, with the ids of the results that nothing reads after it.

    A run keeps to the one that it began with, while other threads may replace the schedule's.
    """

    parts: list[tuple[Part, list[int]]]
    may_fault: list[Step]
    lacks_kernels: bool


class Schedule:
    """It serves every queue with the same recipes and structure, and holds no tensor of theirs.

    A block has one budget. Under an infinite one, all that can be is fused, and nothing is timed.
    """

    def __init__(self, steps: Sequence[PlacedStep], queue: Queue, budget: CompileBudget) -> None:
        self._steps = steps
        self._dropped = len(queue.recipes) - sum(len(each.operations) for each in steps)
        self._first_budget, self._runs = budget, 0
        self._is_tried = math.isinf(budget.seconds) or queue.device.type != "cpu"
        self._arrangement: Arrangement | None = None
        self.recordings: set[Recording] = set()

    def run(self, queue: Queue, budget: CompileBudget, report: Report) -> list[Any]:
        """Return the held results, at their ids."""
        self._runs += 1
        current, is_trial = self._arrangement, False
        if current is None or (current.lacks_kernels and budget.seconds > 0):
            current = self._arrangement = self._arrange(queue, budget, is_trial)
        elif not self._is_tried and not current.lacks_kernels and self._recurs(budget):
            self._is_tried = is_trial = True
            current = self._arrange(queue, budget, is_trial)
        values: list[Any] = [None] * len(queue.recipes)
        values += reversed(queue.inputs)
        try:
            for part, spent in current.parts:
                part.run(values, report, budget)
                for id in spent:
                    values[id] = None
        except ArgumentError:
            if not current.may_fault:
                raise
            for step in current.may_fault:
                step.is_replayable = False
            self._arrangement = None
            return self.run(queue, budget, report)  # No step writes to an input.
        if is_trial:
            self._arrangement = None
        report.dropped_ops += self._dropped
        return values

    def _recurs(self, budget: CompileBudget) -> bool:
        return budget is not self._first_budget or self._runs > _RUNS_BEFORE_TRIAL

    def _arrange(self, queue: Queue, budget: CompileBudget, is_trial: bool) -> Arrangement:
        spent_by = defaultdict(list)
        for each in (operation for placed in self._steps for operation in placed.operations):
            spent_by[each.last_use].append(each.id)

        def spent(*steps: PlacedStep) -> list[int]:
            return [id for placed in steps for x in placed.operations for id in spent_by[x.id]]

        parts: list[tuple[Part, list[int]]] = []
        pairs = list(zip(self._steps, self._ways(queue, budget), strict=True))
        self.recordings = {way for _, way in pairs if isinstance(way, Recording)}
        for is_recorded, group in groupby(pairs, lambda pair: isinstance(pair[1], Recording)):
            run: list[tuple[PlacedStep, Any]] = list(group)
            if is_recorded and not is_trial:
                parts.append((Replay(run, queue), spent(*(placed for placed, _ in run))))
                continue
            for placed, way in run:
                part = Replay([(placed, way)], queue) if is_recorded else way
                if is_trial and placed.step.is_built_in and isinstance(part, Replay | Launched):
                    part = Trial(placed, part)
                parts.append((part, spent(placed)))
        may_fault = [x.step for x, way in pairs if isinstance(way, Recording) and x.step.may_fault]
        return Arrangement(parts, may_fault, any(isinstance(way, Uncompiled) for _, way in pairs))

    def _ways(self, queue: Queue, budget: CompileBudget) -> list[Part | Recording]:
        """Minor steps are fused only beside a replay, and with what is left of the budget."""
        ways: list[Part | Recording] = [
            Eager(each) if each.step.is_minor else self._way(each, queue, budget)
            for each in self._steps
        ]
        if any(isinstance(way, Recording) for way in ways):
            for number, each in enumerate(self._steps):
                way = self._way(each, queue, budget) if each.step.is_minor else None
                if isinstance(way, Recording | Uncompiled):
                    ways[number] = way
        return ways

    def _way(self, placed: PlacedStep, queue: Queue, budget: CompileBudget) -> Part | Recording:
        if placed.step.launch is None:
            return Eager(placed)
        if placed.step.is_slower and not math.isinf(budget.seconds):
            return Eager(placed, "its kernel measured slower than PyTorch's")
        # PyTorch has no kernel for a packed weight, so waiting would only compile another.
        is_packed = packed_kinds([queue.inputs[~n] for n in placed.sources if n < 0])
        try:
            with nullcontext() if is_packed else budget.applied():
                return record(placed, queue) or Launched(placed)
        except OverBudget:
            return Uncompiled(placed)
