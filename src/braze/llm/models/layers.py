"""The layers that families share. Each works in place on a step's `Activations`."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

import torch

from braze import ops
from braze.llm.batch import Batch
from braze.llm.kv_cache import LayerCache
from braze.llm.rope import Rope
from braze.llm.scheduler import MAX_STEP_TOKENS
from braze.llm.sources.config import Activation, ModelConfig
from braze.llm.weights import Linear
from braze.ops.scaling import scaled_sum
from braze.runtime.memory import Arena

_ALIGNMENT_ROOM = 4096


class Activations(NamedTuple):
    """Buffers with a row for each token of a step. Every layer reuses them."""

    hidden: torch.Tensor
    qkv: torch.Tensor
    attended: torch.Tensor
    gated: torch.Tensor
    kept_hidden: torch.Tensor
    kept_attended: torch.Tensor
    update: torch.Tensor  # a block's result, when it cannot be added to `hidden` at once
    normed_qkv: torch.Tensor

    @classmethod
    def allocate(cls, config: ModelConfig, device: torch.device) -> Self:
        hidden, query = config.hidden_size, config.query_width
        qkv = query + 2 * config.key_width
        normed = qkv if config.has_head_norms else 0
        widths = hidden, qkv, query, config.intermediate_size, hidden, query, hidden, normed
        nbytes = sum(MAX_STEP_TOKENS * width * 4 + _ALIGNMENT_ROOM for width in widths)
        arena = Arena(nbytes, device)
        return cls(*(arena.take((MAX_STEP_TOKENS, width), torch.float32) for width in widths))

    def first(self, rows: int) -> "Activations":
        return Activations(*(buffer[:rows] for buffer in self))

    def keep(self, rows: torch.Tensor) -> "Activations":
        """Only `rows` of the residual stream and of the attention's result."""
        kept = self.first(len(rows))
        return kept._replace(
            hidden=ops.embedding(rows, self.hidden, out=kept.kept_hidden),
            attended=ops.embedding(rows, self.attended, out=kept.kept_attended),
        )


class Block(Protocol):
    """What follows attention in a layer."""

    def __call__(self, x: Activations) -> None:
        """Add the block's result to `hidden`."""

    @property
    def weight_bytes(self) -> int:
        """The packed bytes that one token reads."""


@dataclass(frozen=True, slots=True)
class Output:
    """A block's last projection. Its result is normalised, scaled and added to `hidden`."""

    linear: Linear
    norm: ops.RmsNorm | None = None
    scale: float = 1.0

    def __call__(self, source: torch.Tensor, x: Activations) -> None:
        weight, bias = self.linear.weight, self.linear.bias
        if self.norm is None and self.scale == 1:
            ops.linear(source, weight, bias, residual=x.hidden, out=x.hidden)
            return
        ops.linear(source, weight, bias, out=x.update)
        if self.norm is not None:
            ops.rms_norm(x.update, *self.norm, out=x.update)
        scaled_sum(x.update, self.scale, x.hidden, out=x.hidden)


@dataclass(frozen=True, slots=True)
class Attention:
    norm: ops.RmsNorm
    qkv: Linear
    head_norms: list[ops.RmsNorm]  # of queries and of keys, or none
    output: Output
    rope: Rope
    heads: int
    head_dim: int
    window: int | None
    scale: float | None = None

    def attend(self, x: Activations, batch: Batch, cache: LayerCache) -> None:
        """Fill `attended` from `hidden`, adding the step's keys and values to the cache."""
        ops.linear(x.hidden, self.qkv.weight, self.qkv.bias, norm=self.norm, out=x.qkv)
        heads = x.qkv.view(len(x.qkv), -1, self.head_dim)
        first_value = self.heads + cache.keys.shape[1]
        query, key = heads[:, : self.heads], heads[:, self.heads : first_value]
        if self.head_norms:
            # Only all heads together form evenly spaced rows, so each norm covers them all.
            normed = x.normed_qkv.view(heads.shape)
            key = ops.rms_norm(heads, *self.head_norms[1], out=normed)[:, self.heads : first_value]
            self.rope.rotate(key, batch)
            ops.write_kv(key, heads[:, first_value:], *cache, batch.slots)
            query = ops.rms_norm(heads, *self.head_norms[0], out=normed)[:, : self.heads]
            self.rope.rotate(query, batch)
        else:
            self.rope.rotate(heads[:, :first_value], batch)
            ops.write_kv(key, heads[:, first_value:], *cache, batch.slots)
        ops.paged_attention(
            query,
            *cache,
            batch.page_table,
            batch.query_starts,
            batch.context_lengths,
            scale=self.scale,
            window=self.window,
            out=x.attended.view(query.shape),
        )

    @property
    def weight_bytes(self) -> int:
        return self.qkv.weight.nbytes + self.output.linear.weight.nbytes


@dataclass(frozen=True, slots=True)
class GatedMlp:
    norm: ops.RmsNorm
    gate_up: Linear
    down: Output
    activation: Activation

    def __call__(self, x: Activations) -> None:
        """Add the block's result to `hidden`."""
        ops.linear(
            x.hidden,
            self.gate_up.weight,
            self.gate_up.bias,
            norm=self.norm,
            activation=self.activation,
            gated=True,
            out=x.gated,
        )
        self.down(x.gated, x)

    @property
    def weight_bytes(self) -> int:
        return self.gate_up.weight.nbytes + self.down.linear.weight.nbytes
