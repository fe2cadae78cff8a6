"""Whether a call is faster fused or left alone, as measured on the program's own calls."""

import math
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from braze.fusion import internals
from braze.fusion.report import Report
from braze.runtime.tracing import is_tracing

# A callable's first calls plan, and then time each kernel.
_WARM_UP_CALLS = 2
# Rounds end early if one side leads by this factor.
_FEWEST_ROUNDS, _MOST_ROUNDS, _CLEAR_LEAD = 2, 5, 1.25
# A verdict stands for some calls, and for twice as many each time that it is confirmed.
_SHORTEST_TERM, _LONGEST_TERM = 256, 1 << 14
# Sizes are told apart in steps of this part of an octave.
_STEPS_PER_OCTAVE = 4
# How far into lists and dicts the first tensor is looked for.
_MOST_DEPTH, _MOST_ITEMS = 2, 8


class Contest:
    """Fused and eager calls take turns, and the side with the fastest call wins.

    Threads may share one. A call that ends after the verdict does not count.
    """

    def __init__(self, is_on_cpu: bool, warm_up_calls: int = _WARM_UP_CALLS) -> None:
        self._is_on_cpu = is_on_cpu  # Elsewhere, work goes on after the call has returned.
        self._fused: list[float] = []
        self._eager: list[float] = []
        self._warm_up_calls = warm_up_calls
        self._term = self._calls_left = 0
        self._is_eager_faster = False

    @property
    def is_new(self) -> bool:
        return not self._term

    @property
    def steps_aside(self) -> bool:
        return self._is_eager_faster and self._calls_left > 0

    def next_turn(self) -> tuple[bool, bool]:
        """Whether the next call runs eagerly, and whether its time is wanted."""
        if self._calls_left > 0:
            self._calls_left -= 1
            return self._is_eager_faster, False
        return len(self._fused) > len(self._eager), True

    def note_fused(self, seconds: float, report: Report) -> None:
        self._warm_up_calls -= 1
        if report.warm_up_steps or self._calls_left > 0:
            return
        if not report.fused_ops:
            self._decide(is_eager_faster=True)
        # Unfused, the call would take at least as long as its kernels saved.
        elif not self._is_on_cpu or (self._warm_up_calls < 0 and report.seconds_saved > seconds):
            self._decide(is_eager_faster=False)
        elif self._warm_up_calls < 0:
            self._fused.append(seconds)

    def note_eager(self, seconds: float) -> None:
        fused, eager = self._fused, self._eager
        if not fused:
            return
        eager.append(seconds)
        ratio = min(fused) / min(eager)
        is_clear = max(ratio, 1 / ratio) > _CLEAR_LEAD
        if len(eager) >= (_FEWEST_ROUNDS if is_clear else _MOST_ROUNDS):
            self._decide(is_eager_faster=ratio >= 1)

    def _decide(self, is_eager_faster: bool) -> None:
        term = 2 * self._term if is_eager_faster == self._is_eager_faster else 0
        self._term = self._calls_left = min(max(term, _SHORTEST_TERM), _LONGEST_TERM)
        self._is_eager_faster, self._fused, self._eager = is_eager_faster, [], []


class Contests(dict[object, Contest]):
    """Those of one callable. Calls meet in one if their first tensors are of about one size."""

    def of(self, arguments: Sequence[Any]) -> Contest | None:
        """None if the call has no tensor, or is traced: a trace must not depend on the turn."""
        if (first := _first_tensor(arguments, _MOST_DEPTH)) is None:
            return None
        if (obstacle := internals.obstacle()) and is_tracing():
            return None
        with internals.without_overrides():
            is_on_cpu, size, dtype = first.is_cpu, first.numel(), first.dtype
        step = int(_STEPS_PER_OCTAVE * math.log2(size or 1))
        kind = dtype, is_on_cpu, torch.is_grad_enabled(), obstacle
        if (own := self.get((step, kind))) is None:
            own = self.setdefault((step, kind), Contest(is_on_cpu, 0 if self else _WARM_UP_CALLS))
        if own.is_new:  # Fusion gains less on a smaller call, so where it lost, this one would too.
            for larger in range(step + 1, step + 2 * _STEPS_PER_OCTAVE + 1):
                if (other := self.get((larger, kind))) is not None and other.steps_aside:
                    return other
        return own


def _first_tensor(values: Sequence[Any], depth: int) -> Tensor | None:
    """Parameters aside: a graph is given its own, and they say nothing of the call's size."""
    for each in values:
        if isinstance(each, Tensor) and type(each) is not nn.Parameter:
            return each
    for each in values if depth else ():
        if isinstance(each, list | tuple | Mapping):
            items = islice(each.values() if isinstance(each, Mapping) else each, _MOST_ITEMS)
            if (found := _first_tensor(list(items), depth - 1)) is not None:
                return found
    return None
