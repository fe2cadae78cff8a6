"""What drafts add to a step's time, as measured, and how many are worth that.

Drafts slow a step for every sequence, and help only their own. So the aim is the product of the
sequences' speeds, and gains and prices are logarithms. For one sequence, that is tokens a second.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from braze.llm.limits import MAX_STEP_SEQUENCES

MOST_SHAPES = 64
"""Of steps with drafts, whose graphs a runner keeps."""

_FIXED_ROWS = 15  # Until it is measured, reading the weights costs as much as this many rows.
_LEAST_SLOPE = 0.005
# A batch ends with its slowest sequence, so the delay to the others counts for more.
_OTHERS_WEIGHT = 1.5
_STALE_STEPS = 2048  # After these, a shape that seemed too slow gets another chance.
_MOST_STEPS_WITH_DRAFTS = 128  # in a row
_LEAST_SPEEDUP = math.log(1.02)  # Any less is lost in the noise of measuring.


class Prices(NamedTuple):
    """Of a step with this many sequences."""

    sequences: int
    weight: float  # of the time that they all lose
    ratios: list[float]  # its time with 0, 1, 2... more rows, over that of a plain step
    per_row: float  # the least that a row adds to the price, on average

    def between(self, first: int, last: int, overhead: float = 0.0, added: float = 0.0) -> float:
        """Of going from `first` more rows to `last`. Drafting took `overhead`, then `added`."""
        before, after = self.ratios[first] + overhead, self.ratios[last] + overhead + added
        return self.weight * math.log(after / before)


@dataclass(slots=True)
class _Measured:
    ratio: float
    step: int  # when it was last seen
    samples: int = 0


class StepCosts:
    """A shape is a count of sequences, and of the rows beyond one for each."""

    def __init__(self, longest_draft: int) -> None:
        self._longest_draft = longest_draft
        self.plain_seconds: dict[int, float] = {}  # by the count of sequences
        self._measured: dict[tuple[int, int], _Measured] = {}  # The least recently used first.
        self._forgone: dict[tuple[int, int], float] = {}  # in steps, for want of a graph
        self._recording_seconds = 0.0
        self._prices: dict[int, Prices] = {}
        self._steps = self._last_plain_step = 0

    def needs_plain_step(self, sequences: int) -> bool:
        """Other steps are judged by it, so it is measured first, and again now and then."""
        is_old = self._steps - self._last_plain_step >= _MOST_STEPS_WITH_DRAFTS
        return is_old or sequences not in self.plain_seconds

    def observe(self, sequences: int, extra: int, seconds: float, *, is_replay: bool) -> None:
        """Speed drifts with the context and the machine's load, so a shape keeps only a ratio."""
        self._steps += 1
        if not self._steps % _STALE_STEPS:
            self._forget_stale()
        plain = self.plain_seconds.get(sequences)
        if not extra:
            self._last_plain_step = self._steps
            if is_replay:
                self.plain_seconds[sequences] = smoothed(plain, seconds)
            return
        ratios = self.prices(sequences).ratios
        shape, ratio = (sequences, extra), ratios[min(extra, len(ratios) - 1)]
        measured = self._measured[shape] = self._measured.pop(shape, _Measured(ratio, 0))
        measured.step, measured.ratio = self._steps, measured.ratio if measured.samples else ratio
        if len(self._measured) > MOST_SHAPES:
            del self._measured[next(iter(self._measured))]
        if plain is None:
            return
        if not is_replay:
            stall = max(seconds - plain * ratio, 0)
            self._recording_seconds = smoothed(self._recording_seconds or None, stall)
            return
        measured.samples += 1
        error = min(max(seconds / (plain * measured.ratio), 0.5), 2)
        share = max(1 / measured.samples, 0.1)
        measured.ratio *= error**share
        self.plain_seconds[sequences] = plain * error ** (0.2 * (1 - share))
        del self._prices[sequences]

    def prices(self, sequences: int) -> Prices:
        if sequences not in self._prices:
            ratios, weight = self._ratios(sequences), 1 + _OTHERS_WEIGHT * (sequences - 1)
            averages = (math.log(ratios[extra]) / extra for extra in range(1, len(ratios)))
            per_row = weight * min(averages, default=math.inf)
            self._prices[sequences] = Prices(sequences, weight, ratios, per_row)
        return self._prices[sequences]

    def _ratios(self, sequences: int) -> list[float]:
        """Shapes that are not measured follow from the next larger one that is."""
        most = min(MAX_STEP_SEQUENCES - sequences, sequences * self._longest_draft)
        known = {
            extra: max(each.ratio, 1 + _LEAST_SLOPE * extra)
            for (count, extra), each in self._measured.items()
            if count == sequences and each.samples
        }
        slope = 1 / (sequences + _FIXED_ROWS)
        if known:
            slope = max(slope, (known[max(known)] - 1) / max(known))
        ratios, ceiling, each_row = [1.0] * (most + 1), math.inf, math.inf
        for extra in range(most, 0, -1):
            if extra in known:
                ceiling = min(known[extra], ceiling)  # Fewer rows take no longer.
                slope, each_row = (ceiling - 1) / extra, ceiling / (sequences + extra)
            # At worst the time grows evenly. At best it is flat, until arithmetic is the limit.
            worst = 1 + slope * extra
            ratios[extra] = (worst + min(max(each_row * (sequences + extra), 1), worst)) / 2
        return ratios

    def choose(self, prices: Prices, first: int, gains: Sequence[float], overhead: float) -> int:
        """How many of the drafts with these falling `gains` to add to `first` more rows.

        Recording a shape's graph stalls a step. So a new shape waits until going without it has
        cost as much, and recordings never take longer in all than they could have saved.
        """
        sequences, total = prices.sequences, 0.0
        best = best_recorded = sequences * _LEAST_SPEEDUP, 0
        for count, gain in enumerate(gains[: max(len(prices.ratios) - 1 - first, 0)], 1):
            total += gain
            option = total - prices.between(first, first + count, overhead), count
            best = max(best, option)
            if (sequences, first + count) in self._measured:
                best_recorded = max(best_recorded, option)
        if best == best_recorded:
            return best[1]
        shape = sequences, first + best[1]
        forgone = self._forgone.pop(shape, 0.0) + math.expm1(
            (best[0] - best_recorded[0]) / sequences
        )
        if forgone * self.plain_seconds[sequences] >= self._recording_seconds:
            return best[1]
        self._forgone[shape] = forgone
        return best_recorded[1]

    def _forget_stale(self) -> None:
        for measured in self._measured.values():
            if measured.step <= self._steps - _STALE_STEPS:
                measured.samples = 0
        self._prices.clear()


def smoothed(average: float | None, seconds: float) -> float:
    """A moving average, which one stall cannot carry far."""
    return seconds if average is None else 0.7 * average + 0.3 * min(seconds, 1.5 * average)
