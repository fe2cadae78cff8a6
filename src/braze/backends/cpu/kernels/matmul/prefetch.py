"""Fetching the next chunk of weights while tiles multiply this one.

Each tile fetches its share, a little with every step. Many lines at once would stall it.
"""

from collections.abc import Callable, Sequence

from braze.backends.cpu.language import Array, Kernel, Value, Var, minimum
from braze.backends.cpu.language.kernel import CACHE_LINE

# Cursors move by fractions, which have this many bits.
_FRACTION = 16
_WHOLE = 1 << _FRACTION


class Prefetcher:
    """A cursor that crosses a chunk in the time that `rows` rows take to be multiplied by one."""

    def __init__(self, rows: Value) -> None:
        self._pace, self._position = _WHOLE // rows, Var(0)

    def _advance(self, height: int, units: int) -> tuple[Value, Value]:
        """Move by a tile's share of `units`. Gives the first unit passed, and how many were."""
        first, stride = (
            self._position.value >> _FRACTION,
            minimum(self._pace * height, _WHOLE) * units,
        )
        self._position.value += stride
        return first, stride + (_WHOLE - 1) >> _FRACTION


class LinePrefetcher(Prefetcher):
    """Calls `fetch_line` with the numbers of the chunk's cache lines."""

    def __init__(
        self, k: Kernel, rows: Value, step_bytes: int, fetch_line: Callable[[Value], None]
    ) -> None:
        super().__init__(rows)
        self._k, self._step_bytes, self._fetch_line = k, step_bytes, fetch_line

    def fetch(self, height: int, steps: int) -> None:
        """Called for each `steps` steps that a tile multiplies."""
        first, count = self._advance(height, -(-steps * self._step_bytes // CACHE_LINE))
        with self._k.loop(count) as line:
            self._fetch_line(first + line)


class StepPrefetcher(Prefetcher):
    """For a scheme whose steps are so long that it spreads their prefetches out itself."""

    def __init__(self, rows: Value, planes: Sequence[Array]) -> None:
        super().__init__(rows)
        self._planes = planes

    def next_step(self, height: int) -> list[Array]:
        """The step to prefetch, in each plane, while a tile multiplies one."""
        step, _ = self._advance(height, 1)
        return [plane.at(step) for plane in self._planes]
