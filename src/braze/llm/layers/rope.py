"""The cosine and sine tables of rotary position embedding."""

import math
from collections.abc import Sequence
from typing import Protocol

import torch

from braze import ops
from braze.llm.layers.batch import Batch, Span
from braze.llm.sources.config import RopeConfig
from braze.runtime.arithmetic import cdiv
from braze.runtime.memory import allocate

_BLOCK = 1024  # positions filled at a time


def _llama3_share(rope: RopeConfig, frequencies: torch.Tensor) -> torch.Tensor:
    turns = frequencies * rope.original_max_position_embeddings / math.tau
    return (rope.high_freq_factor - turns) / (rope.high_freq_factor - rope.low_freq_factor)


def _yarn_share(rope: RopeConfig, head_dim: int) -> torch.Tensor:
    def pair_that_turns(times: float) -> float:
        period = rope.original_max_position_embeddings / (times * math.tau)
        return head_dim / 2 * math.log(period, rope.rope_theta)

    first, last = pair_that_turns(rope.beta_fast), pair_that_turns(rope.beta_slow)
    if rope.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_dim - 1)
    return (torch.arange(head_dim // 2, dtype=torch.float32) - first) / (last - first or 1e-3)


def frequencies(rope: RopeConfig, head_dim: int) -> torch.Tensor:
    """Radians per position for each pair."""
    exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
    plain: torch.Tensor = 1.0 / rope.rope_theta**exponents
    scaled = _scaled(rope, plain, head_dim)
    if rope.frequency_divisors:
        return scaled / torch.tensor(rope.frequency_divisors, dtype=torch.float32)
    return scaled


def _scaled(rope: RopeConfig, plain: torch.Tensor, head_dim: int) -> torch.Tensor:
    """Scaling slows a share of each frequency by `factor`."""
    match rope.rope_type:
        case "default":
            return plain
        case "linear":
            return plain / rope.factor
        case "llama3":
            share = _llama3_share(rope, plain)
        case "yarn":
            share = _yarn_share(rope, head_dim)
    return torch.lerp(plain, plain / rope.factor, share.clamp(0, 1))


def amplitude(rope: RopeConfig) -> float:
    """YaRN sharpens attention by lengthening queries and keys."""
    if rope.rope_type != "yarn":
        return 1.0
    if rope.attention_factor is not None:
        return rope.attention_factor
    growth = 0.1 * math.log(max(rope.factor, 1.0))
    if rope.mscale and rope.mscale_all_dim:
        return (1 + growth * rope.mscale) / (1 + growth * rope.mscale_all_dim)
    return 1 + growth


class Rope(Protocol):
    def prepare(self, spans: Sequence[Span]) -> None:
        """Get ready for a step, outside its graph."""

    def rotate(self, heads: torch.Tensor, batch: Batch) -> None:
        """Turn `heads` [tokens, heads, size] in place."""


class RopeTables:
    """Filled only as far as has been needed: a long context's tables take tens of megabytes."""

    def __init__(self, rope: RopeConfig, head_dim: int, length: int, device: torch.device) -> None:
        self._frequencies = frequencies(rope, head_dim)
        self._amplitude = amplitude(rope)
        self._filled = 0
        shape = (2, cdiv(length, _BLOCK) * _BLOCK, head_dim // 2)
        self.cos, self.sin = allocate(shape, torch.float32, device)

    def rotate(self, heads: torch.Tensor, batch: Batch) -> None:
        ops.rotary(heads, batch.positions, self.cos, self.sin, out=heads)

    def prepare(self, spans: Sequence[Span]) -> None:
        length = max([span.end for span in spans])
        while self._filled < length:
            start, end = self._filled, self._filled + _BLOCK
            angles = torch.outer(torch.arange(start, end, dtype=torch.float32), self._frequencies)
            self.cos[start:end] = angles.cos() * self._amplitude
            self.sin[start:end] = angles.sin() * self._amplitude
            self._filled = end
