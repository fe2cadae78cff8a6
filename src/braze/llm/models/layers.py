"""The layers that families share. Each works in place on a step's `Activations`."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch

from braze import ops
from braze.llm.batch import Batch
from braze.llm.config import Activation, ModelConfig
from braze.llm.kv_cache import LayerCache
from braze.llm.rope import RopeTables
from braze.llm.scheduler import MAX_STEP_TOKENS
from braze.llm.weights import Linear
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

    @classmethod
    def allocate(cls, config: ModelConfig, device: torch.device) -> Self:
        hidden, query = config.hidden_size, config.query_width
        widths = (
            hidden,
            query + 2 * config.key_width,
            query,
            config.intermediate_size,
            hidden,
            query,
        )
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


@dataclass(frozen=True, slots=True)
class Attention:
    norm: ops.RmsNorm
    qkv: Linear
    output: Linear
    rope: RopeTables
    heads: int
    head_dim: int

    def attend(self, x: Activations, batch: Batch, cache: LayerCache) -> None:
        """Fill `attended` from `hidden`, adding the step's keys and values to the cache."""
        ops.linear(x.hidden, self.qkv.weight, self.qkv.bias, norm=self.norm, out=x.qkv)
        heads = x.qkv.view(len(x.qkv), -1, self.head_dim)
        first_value = self.heads + cache.keys.shape[1]
        rotated = heads[:, :first_value]
        ops.rotary(rotated, batch.positions, self.rope.cos, self.rope.sin, out=rotated)
        ops.write_kv(rotated[:, self.heads :], heads[:, first_value:], *cache, batch.slots)
        query = heads[:, : self.heads]
        ops.paged_attention(
            query,
            *cache,
            batch.page_table,
            batch.query_starts,
            batch.context_lengths,
            out=x.attended.view(query.shape),
        )

    def project(self, x: Activations) -> None:
        """Add the projection of `attended` to `hidden`."""
        ops.linear(
            x.attended, self.output.weight, self.output.bias, residual=x.hidden, out=x.hidden
        )

    @property
    def weight_bytes(self) -> int:
        return self.qkv.weight.nbytes + self.output.weight.nbytes


@dataclass(frozen=True, slots=True)
class GatedMlp:
    norm: ops.RmsNorm
    gate_up: Linear
    down: Linear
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
        ops.linear(x.gated, self.down.weight, self.down.bias, residual=x.hidden, out=x.hidden)

    @property
    def weight_bytes(self) -> int:
        return self.gate_up.weight.nbytes + self.down.weight.nbytes
