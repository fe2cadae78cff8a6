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


def _yarn_share(rope: RopeConfig, rotary_dim: int) -> torch.Tensor:
    def pair_that_turns(times: float) -> float:
        period = rope.original_max_position_embeddings / (times * math.tau)
        return rotary_dim / 2 * math.log(period, rope.rope_theta)

    first, last = pair_that_turns(rope.beta_fast), pair_that_turns(rope.beta_slow)
    if rope.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rotary_dim - 1)
    return (torch.arange(rotary_dim // 2, dtype=torch.float32) - first) / (last - first or 1e-3)


def frequencies(rope: RopeConfig, rotary_dim: int, length: int = 0) -> torch.Tensor:
    """Radians per position for each pair, in a model whose context is `length` tokens.

    LongRoPE's factors follow that context, and never a sequence's own length. So a key stays valid
    as its sequence grows, and for any other sequence with the same prefix.
    """
    exponents = torch.arange(0, rotary_dim, 2, dtype=torch.float32) / rotary_dim
    plain: torch.Tensor = 1.0 / rope.rope_theta**exponents
    scaled = _scaled(rope, plain, rotary_dim, length)
    if rope.frequency_divisors:
        return scaled / torch.tensor(rope.frequency_divisors, dtype=torch.float32)
    return scaled


def _scaled(rope: RopeConfig, plain: torch.Tensor, rotary_dim: int, length: int) -> torch.Tensor:
    """Scaling slows a share of each frequency by `factor`."""
    match rope.rope_type:
        case "default":
            return plain
        case "linear":
            return plain / rope.factor
        case "proportional":
            turning = int(rope.partial_rotary_factor * rotary_dim // 2)
            return plain / rope.factor * (torch.arange(len(plain)) < turning)
        case "longrope":
            is_long = length > rope.original_max_position_embeddings
            factors = rope.long_factor if is_long else rope.short_factor
            return plain / torch.tensor(factors, dtype=torch.float32)
        case "llama3":
            share = _llama3_share(rope, plain)
        case "yarn":
            share = _yarn_share(rope, rotary_dim)
    return torch.lerp(plain, plain / rope.factor, share.clamp(0, 1))


def amplitude(rope: RopeConfig) -> float:
    """YaRN and LongRoPE sharpen attention by lengthening queries and keys."""
    if rope.rope_type not in ("yarn", "longrope"):
        return 1.0
    if rope.attention_factor is not None:
        return rope.attention_factor
    if rope.rope_type == "longrope":
        return math.sqrt(1 + math.log(max(rope.factor, 1.0), rope.original_max_position_embeddings))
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

    def __init__(
        self,
        rope: RopeConfig,
        rotary_dim: int,
        length: int,
        device: torch.device,
        interleaved: bool = False,
    ) -> None:
        self.config, self._interleaved = rope, interleaved
        self._frequencies = frequencies(rope, rotary_dim, length)
        self._filled = 0
        shape = (2, cdiv(length, _BLOCK) * _BLOCK, rotary_dim // 2)
        self.cos, self.sin = allocate(shape, torch.float32, device)

    def rotate(self, heads: torch.Tensor, batch: Batch) -> None:
        tables = self.cos, self.sin
        ops.rotary(heads, batch.positions, *tables, interleaved=self._interleaved, out=heads)

    def amplitudes(self, positions: torch.Tensor) -> torch.Tensor | float:
        """What the pairs at a column of positions are multiplied by."""
        return amplitude(self.config)

    def prepare(self, spans: Sequence[Span]) -> None:
        length = max([span.end for span in spans])
        while self._filled < length:
            start, end = self._filled, self._filled + _BLOCK
            positions = torch.arange(start, end, dtype=torch.float32)[:, None]
            angles, amplitudes = positions * self._frequencies, self.amplitudes(positions)
            self.cos[start:end] = angles.cos() * amplitudes
            self.sin[start:end] = angles.sin() * amplitudes
            self._filled = end
