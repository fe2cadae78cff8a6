"""How many prompt tokens fit in a step of a given duration, on this machine and model."""

from collections.abc import Iterable

from braze.llm.engine.plan import Chunk
from braze.llm.limits import MAX_STEP_TOKENS

FEWEST_TOKENS = 32
"""A shorter step would spend most of its time reading the weights."""

# About here, a token's attention costs as much as its weights. Measuring corrects the rest.
_ATTENTION_PARITY = 4096


def _cost(position: int) -> float:
    return 1 + position / _ATTENTION_PARITY


class Pace:
    """Follows the speed of the latest long step. How a prompt is cut never changes its result."""

    def __init__(self) -> None:
        self._cost_per_second = 0.0

    def observe(self, chunks: Iterable[Chunk], seconds: float) -> None:
        cost = sum(len(each.token_ids) * _cost(each.start) for each in chunks)
        self._cost_per_second = cost / max(seconds, 1e-6)

    def tokens(self, seconds: float, position: int) -> int:
        """A power of two, so that the same shapes of step recur and their graphs replay."""
        affordable = int(self._cost_per_second * seconds / _cost(position))
        return min(1 << max(affordable, FEWEST_TOKENS).bit_length() - 1, MAX_STEP_TOKENS)
