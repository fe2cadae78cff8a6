"""Log-probabilities: taken from a row of logits, and kept compactly until they are read."""

from array import array
from collections.abc import Callable, Sequence
from typing import Self, overload

import msgspec
import torch

from braze.llm.outputs import Logprob


class TopLogprobs(msgspec.Struct, array_like=True):
    """The chosen token and then the likeliest in order, before penalties and temperature."""

    tokens: list[int]
    values: list[float]
    chosen_rank: int

    @classmethod
    def of(cls, logits: torch.Tensor, chosen: int, count: int) -> Self:
        logprobs = logits.log_softmax(0)
        values, tokens = logprobs.topk(min(count, len(logprobs)))
        rank = int((logits > logits[chosen]).sum()) + 1
        return cls([chosen, *tokens.tolist()], [float(logprobs[chosen]), *values.tolist()], rank)


class Logprobs(Sequence[dict[int, Logprob]]):
    """An entry for each of a run of tokens. It takes 8 bytes a token listed, until it is read."""

    def __init__(self, token_text: Callable[[int], str]) -> None:
        self._token_text = token_text
        self._tokens, self._values, self._ranks = array("i"), array("f"), array("i")
        self._width = 0

    def put(self, position: int, entry: TopLogprobs) -> None:
        """Make `entry` the last one. It replaces what an interrupted step left at `position`."""
        self._width = len(entry.tokens)
        self._tokens[position * self._width :] = array("i", entry.tokens)
        self._values[position * self._width :] = array("f", entry.values)
        self._ranks[position:] = array("i", [entry.chosen_rank])

    def __len__(self) -> int:
        return len(self._ranks)

    @overload
    def __getitem__(self, index: int) -> dict[int, Logprob]: ...

    @overload
    def __getitem__(self, index: slice) -> list[dict[int, Logprob]]: ...

    def __getitem__(self, index: int | slice) -> dict[int, Logprob] | list[dict[int, Logprob]]:
        positions = range(len(self))[index]
        if isinstance(positions, range):
            return [self[position] for position in positions]
        run = slice(positions * self._width, (positions + 1) * self._width)
        ranks = self._ranks[positions], *range(1, self._width)
        return {
            token: Logprob(value, rank, self._token_text(token))
            for token, value, rank in zip(self._tokens[run], self._values[run], ranks, strict=True)
        }
