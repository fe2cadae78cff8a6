"""How many prompt tokens fit in a step of a given duration, on this machine and model."""

from collections.abc import Iterable

from braze.llm.engine.plan import Chunk
from braze.llm.limits import MAX_STEP_TOKENS

FEWEST_TOKENS = 32
"""A shorter step would spend most of its time reading the weights."""

# About here, a token's attention costs as much as its weights. Measuring corrects the rest.
_ATTENTION_PARITY = 4096
_UNMEASURED_SECONDS = 0.005  # for a token


def _cost(position: int) -> float:
    return 1 + position / _ATTENTION_PARITY


class Pace:
    """Follows the speed of the latest long step. How a prompt is cut never changes its result."""

    def __init__(self) -> None:
        self._seconds_per_cost = _UNMEASURED_SECONDS

    def observe(self, chunks: Iterable[Chunk], seconds: float) -> None:
        cost = sum(len(each.token_ids) * _cost(each.start) for each in chunks)
        self._seconds_per_cost = max(seconds, 1e-6) / cost

    def seconds(self, tokens: int, position: int) -> float:
        return tokens * _cost(position) * self._seconds_per_cost

    def tokens(self, seconds: float, position: int) -> int:
        return int(min(max(seconds / self.seconds(1, position), FEWEST_TOKENS), MAX_STEP_TOKENS))
