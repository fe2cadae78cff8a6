"""The host's part of sampling one sequence. `ops.sample` does the rest."""

import random
from collections.abc import Iterable
from hashlib import blake2b
from typing import NamedTuple, Self, cast

import msgspec
import torch

from braze.llm.sampling.params import SamplingParams
from braze.llm.sampling.penalties import Penalties

_MIN_TEMPERATURE = 1e-5  # Below this, dividing by it could overflow; the result is greedy anyway.
_FLOAT = torch.finfo(torch.float32)
_MAX_INT = torch.iinfo(torch.int32).max


class SamplingSpec(msgspec.Struct, array_like=True, frozen=True):
    """One completion's parameters, all set and within the ranges of the kernel's types."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: dict[int, float]
    logprobs: int | None
    prompt_logprobs: int | None
    seed: int
    index: int  # among its request's `n`
    prompt_length: int

    @classmethod
    def of(cls, params: SamplingParams, index: int, prompt_length: int) -> Self:
        temperature = 1.0 if params.temperature is None else params.temperature
        return cls(
            temperature=0.0 if temperature < _MIN_TEMPERATURE else min(temperature, _FLOAT.max),
            top_k=min(max(params.top_k or 0, 0), _MAX_INT),
            top_p=max(params.top_p or 1.0, _FLOAT.tiny),
            min_p=params.min_p or 0.0,
            repetition_penalty=params.repetition_penalty or 1.0,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            logit_bias=cast("dict[int, float]", params.logit_bias or {}),
            logprobs=_top_count(params.logprobs),
            prompt_logprobs=_top_count(params.prompt_logprobs),
            seed=random.getrandbits(64) if params.seed is None else params.seed,
            index=index,
            prompt_length=prompt_length,
        )

    @property
    def has_penalties(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)

    def uniform(self, position: int) -> float:
        """The random number in [0, 1) that picks the token at `position`.

        It is a hash of the seed and the position, so batching, pre-emption and interrupts cannot
        shift it. Its 24 bits are exact in float32.
        """
        counter = b"%d %d %d" % (self.seed, self.index, position - self.prompt_length)
        return int.from_bytes(blake2b(counter, digest_size=3).digest()) / 2**24

    def new_penalties(self, history: Iterable[int]) -> Penalties | None:
        """`history` is the sequence's tokens before the first that a step will bring."""
        if not self.has_penalties:
            return None
        strengths = self.repetition_penalty, self.presence_penalty, self.frequency_penalty
        penalties = Penalties(*strengths, self.prompt_length)
        penalties.extend(history)
        return penalties


def _top_count(count: int | None) -> int | None:
    return None if count is None else _MAX_INT if count < 0 else min(count, _MAX_INT)


class SamplingRows(NamedTuple):
    """The arguments of `ops.sample`, with a row for each sequence."""

    temperature: torch.Tensor
    top_k: torch.Tensor
    top_p: torch.Tensor
    min_p: torch.Tensor
    uniform: torch.Tensor
