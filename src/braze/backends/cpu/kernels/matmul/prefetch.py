"""Fetching the next chunk of weights while tiles multiply this one."""

from collections.abc import Callable

from braze.backends.cpu.language import Kernel, Value, Var, minimum
from braze.backends.cpu.language.kernel import CACHE_LINE

# The cursor moves by fractions of a line, which have this many bits.
_FRACTION = 16
_WHOLE = 1 << _FRACTION
# A tile this short is most often alone, and about to read what it fetches, so that goes to L1.
_SHORT_TILE = 2
_LINE_BITS = CACHE_LINE.bit_length() - 1


class Prefetcher:
    """Calls `fetch_line` with each of a chunk's lines and a cache level, while `rows` rows pass.

    Each tile fetches its share, a little at a time: many lines at once would stall it.
    """

    def __init__(
        self, k: Kernel, rows: Value, step_bytes: int, fetch_line: Callable[[Value, int], None]
    ) -> None:
        self._k, self._step_bytes, self._fetch_line = k, step_bytes, fetch_line
        self._pace, self._position = (rows + _WHOLE - 1) // rows, Var(0)

    def fetch(self, height: int, steps: float) -> None:
        """Called for each `steps` steps that a tile of `height` rows multiplies."""
        share, nbytes = minimum(self._pace * height, _WHOLE), int(steps * self._step_bytes)
        first = self._position.value >> _FRACTION
        self._position.value += (share * nbytes + CACHE_LINE - 1) >> _LINE_BITS
        with self._k.loop(first, self._position.value >> _FRACTION) as line:
            self._fetch_line(line, 1 if height <= _SHORT_TILE else 2)
