"""The ways in which one step of a schedule can run, besides in a replay."""

import time
from contextlib import nullcontext
from typing import Any, NamedTuple, Protocol

from braze.fusion.report import Report
from braze.fusion.run.recording import packed_kinds
from braze.fusion.run.step import PlacedStep
from braze.runtime.compiles import CompileBudget, OverBudget

# PyTorch takes a step over if it is faster by this share, and by more than a launch of its own.
_MARGIN, _LAUNCH_SECONDS = 1.1, 30e-6
_TRIAL_ROUNDS = 3
# What `Eager` spends on an operation besides PyTorch's own time.
_EAGER_OVERHEAD_SECONDS = 10e-6


class Part(Protocol):
    def run(self, values: list[Any], report: Report, budget: CompileBudget) -> None:
        """`values` holds the queue's results by id, and then its inputs, the first last."""


class Eager(NamedTuple):
    placed: PlacedStep
    reason: str | None = None

    def run(self, values: list[Any], report: Report, budget: CompileBudget) -> None:
        frame = self.placed.frame(values)
        self.placed.step.run_eagerly(frame, report, self.reason)
        self.placed.keep(frame, values)


class Uncompiled(NamedTuple):
    """Run by PyTorch for now. The time that this takes is added to the time for compiling."""

    placed: PlacedStep

    def run(self, values: list[Any], report: Report, budget: CompileBudget) -> None:
        start = time.perf_counter()
        Eager(self.placed, "its kernel is not compiled yet").run(values, report, budget)
        budget.seconds += time.perf_counter() - start
        report.warm_up_steps += 1


class Launched(NamedTuple):
    """Run by the optimization's own Python."""

    placed: PlacedStep

    def run(self, values: list[Any], report: Report, budget: CompileBudget) -> None:
        step, frame = self.placed.step, self.placed.frame(values)
        try:
            with budget.applied() if step.is_built_in else nullcontext():
                step.run(frame, report)
        except OverBudget:
            Uncompiled(self.placed).run(values, report, budget)
        else:
            self.placed.keep(frame, values)
            report.seconds_saved += step.seconds_saved or 0


class Trial(NamedTuple):
    """Runs `fused`, and times it against PyTorch if the step has not been timed elsewhere."""

    placed: PlacedStep
    fused: Part

    def run(self, values: list[Any], report: Report, budget: CompileBudget) -> None:
        def seconds(part: Part, values: list[Any], report: Report) -> float:
            start = time.perf_counter()
            part.run(values, report, budget)
            return time.perf_counter() - start

        step, waiting = self.placed.step, report.warm_up_steps
        ours = seconds(self.fused, values, report)
        is_ours_alone = packed_kinds([values[source] for source in self.placed.sources])
        if step.seconds_saved is not None or is_ours_alone or report.warm_up_steps > waiting:
            return
        # PyTorch's first run of a size may compile a kernel of its own, so it always gets two.
        theirs = seconds(Eager(self.placed), values.copy(), Report())
        # The first to run found the caches cold, so a loss is measured again.
        for _ in range(_TRIAL_ROUNDS):
            theirs = min(theirs, seconds(Eager(self.placed), values.copy(), Report()))
            if ours > theirs * _MARGIN + _LAUNCH_SECONDS:
                ours = min(ours, seconds(self.fused, values.copy(), Report()))
            if ours <= theirs * _MARGIN + _LAUNCH_SECONDS:
                break
        else:
            step.is_slower = True
        step.seconds_saved = theirs - ours - _EAGER_OVERHEAD_SECONDS * len(step.operations)
        report.warm_up_steps += 1
