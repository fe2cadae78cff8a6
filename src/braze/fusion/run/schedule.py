"""How one queue runs: which of its steps are replayed together, and which are left to PyTorch."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from itertools import groupby
from typing import Any

from braze.errors import ArgumentError
from braze.fusion.build.repeat import Repeated
from braze.fusion.report import Report
from braze.fusion.run.parts import Eager, Launched, Part, Trial, Uncompiled
from braze.fusion.run.queue import Queue
from braze.fusion.run.recording import Recording, packed_kinds, record
from braze.fusion.run.replay import Replay
from braze.fusion.run.step import PlacedStep, Step
from braze.runtime.compiles import CompileBudget, OverBudget

# A trial costs an eager run, so it waits for a later block to need the queue, or for this many.
_RUNS_BEFORE_TRIAL = 64


class Schedule:
    """It serves every queue with the same recipes and structure, and holds no tensor of theirs.

    A block has one budget. Under an infinite one, all that can be is fused, and nothing is timed.
    """

    def __init__(
        self,
        steps: Sequence[PlacedStep],
        queue: Queue,
        circumstances: Hashable,
        budget: CompileBudget,
    ) -> None:
        self._steps, self._circumstances = steps, circumstances
        self._dropped = len(queue.recipes) - sum(len(each.operations) for each in steps)
        self._first_budget, self._runs = budget, 0
        self._is_tried = math.isinf(budget.seconds) or queue.device.type != "cpu"
        # Each part, and the ids of the results that nothing reads after it.
        self._parts: list[tuple[Part, list[int]]] | None = None
        self._lacks_kernels = False
        self._may_fault: list[Step] = []

    def run(self, queue: Queue, budget: CompileBudget, report: Report) -> list[Any]:
        """Return the held results, at their ids."""
        self._runs += 1
        parts = self._parts
        if parts is None or (self._lacks_kernels and budget.seconds > 0):
            parts = self._parts = self._arrange(queue, budget, is_trial=False)
        elif not self._is_tried and not self._lacks_kernels and self._recurs(budget):
            self._is_tried, self._parts = True, None
            parts = self._arrange(queue, budget, is_trial=True)
        values: list[Any] = [None] * len(queue.recipes)
        values += reversed(queue.inputs)
        try:
            for part, spent in parts:
                part.run(values, report, budget)
                for id in spent:
                    values[id] = None
        except ArgumentError:
            if not self._may_fault:
                raise
            for step in self._may_fault:
                step.has_faulted = True
            self._parts = None
            return self.run(queue, budget, report)  # No step writes to an input.
        report.dropped_ops += self._dropped
        return values

    def _recurs(self, budget: CompileBudget) -> bool:
        return budget is not self._first_budget or self._runs > _RUNS_BEFORE_TRIAL

    def _arrange(
        self, queue: Queue, budget: CompileBudget, is_trial: bool
    ) -> list[tuple[Part, list[int]]]:
        spent_by = defaultdict(list)
        for each in (operation for placed in self._steps for operation in placed.operations):
            spent_by[each.last_use].append(each.id)

        def spent(*steps: PlacedStep) -> list[int]:
            return [id for placed in steps for x in placed.operations for id in spent_by[x.id]]

        parts: list[tuple[Part, list[int]]] = []
        pairs = zip(self._steps, self._ways(queue, budget), strict=True)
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
        return parts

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
        self._lacks_kernels = any(isinstance(way, Uncompiled) for way in ways)
        replayed = (
            x.step for x, way in zip(self._steps, ways, strict=True) if type(way) is Recording
        )
        self._may_fault = [
            x for x in replayed if isinstance(x.launch, Repeated) and x.launch.may_fault
        ]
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
                return record(placed, queue, self._circumstances) or Launched(placed)
        except OverBudget:
            return Uncompiled(placed)
