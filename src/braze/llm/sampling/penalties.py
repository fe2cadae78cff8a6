"""Repetition, presence and frequency penalties, and `logit_bias`."""

from array import array
from collections.abc import Iterable, Mapping

import torch


class LogitBias:
    def __init__(self, biases: Mapping[int, float]) -> None:
        self._tokens = torch.tensor(list(biases), dtype=torch.int64, device="cpu")
        self._values = torch.tensor(list(biases.values()), dtype=torch.float32, device="cpu")

    def apply(self, logits: torch.Tensor) -> torch.Tensor:
        """A biased copy of one row."""
        return logits.index_add(0, self._tokens.to(logits.device), self._values.to(logits.device))


class Penalties:
    """Counts each token as it comes, so a step's cost follows only the distinct tokens so far.

    Repetition counts the prompt and the output; presence and frequency only the output.
    """

    def __init__(
        self, repetition: float, presence: float, frequency: float, prompt_length: int
    ) -> None:
        self._repetition, self._presence, self._frequency = repetition, presence, frequency
        self._prompt_left = prompt_length
        self._tokens, self._counts = array("q"), array("q")
        self._places: dict[int, int] = {}  # of each token in those two

    def extend(self, token_ids: Iterable[int]) -> None:
        for token in token_ids:
            place = self._places.setdefault(token, len(self._tokens))
            if place == len(self._tokens):
                self._tokens.append(token)
                self._counts.append(0)
            if self._prompt_left:
                self._prompt_left -= 1
            else:
                self._counts[place] += 1

    def apply(self, logits: torch.Tensor) -> torch.Tensor:
        """A penalised copy of one row. It is finite exactly where the row is."""
        tokens, counts = (
            torch.frombuffer(each, dtype=torch.int64).to(logits.device, copy=True)
            for each in (self._tokens, self._counts)
        )
        seen = logits[tokens]
        scaled = torch.where(seen > 0, seen / self._repetition, seen * self._repetition)
        lowered = scaled.nan_to_num() - (self._presence + self._frequency * counts) * (counts > 0)
        return logits.index_put((tokens,), torch.where(seen.isfinite(), lowered, seen))
