"""Grouped-query attention over the paged cache."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from braze import ops
from braze.llm.cache.spec import CacheSpec
from braze.llm.cache.storage import PagedCache
from braze.llm.layers.batch import Batch
from braze.llm.layers.buffers import Buffers
from braze.llm.layers.composite import SideBySide
from braze.llm.layers.projection import Output, Projection
from braze.llm.layers.rope import Rope
from braze.ops import formulas

Heads = Sequence[torch.Tensor]
"""Queries, keys and values, each as [tokens, heads, size]."""


@dataclass(frozen=True, slots=True)
class Attention:
    """With no `key_heads`, it has only queries, and attends over another layer's cache."""

    norm: ops.RmsNorm | None
    qkv: Projection  # If it has no rows for values, the keys serve as both.
    head_norms: list[ops.RmsNorm]  # of queries, of keys and of values, as far as they have one
    output: Output
    rope: Rope | None
    query_heads: int
    key_heads: int
    head_dim: int
    window: int | None
    buffers: Buffers
    scale: float | None = None
    sinks: torch.Tensor | None = None  # a logit for each query head, which has no value
    query_rope: Rope | None = None  # if it is not that of the keys
    has_gate: bool = False  # In `qkv`, each head's query is followed by a gate for its result.

    @property
    def cache_spec(self) -> CacheSpec | None:
        if not self.key_heads:
            return None
        parts = self.qkv.parts if isinstance(self.qkv, SideBySide) else (self.qkv,)
        return CacheSpec.attention(
            self.key_heads,
            (self.head_dim, self.head_dim),
            self.buffers.device,
            window=self.window,
            hidden_size=self.qkv.weight.in_features,
            has_plain_keys=not self.head_norms and all(each.bias is None for each in parts),
        )

    @property
    def weight_bytes(self) -> int:
        return self.qkv.nbytes + self.output.projection.nbytes

    def mix(self, hidden: torch.Tensor, batch: Batch, cache: PagedCache) -> torch.Tensor:
        rows, (keys, values) = len(hidden), cache.tensors
        heads = self._heads_buffer("qkv", rows, self.qkv.out_features // self.head_dim)
        self.qkv(hidden, heads.flatten(1), norm=self.norm)
        query, key, value = self.split_heads(heads, batch)
        if self.key_heads:
            ops.write_kv(key, value, keys, values, cache.slots)
        attended = ops.paged_attention(
            query,
            keys,
            values,
            cache.page_table,
            batch.query_starts,
            batch.context_lengths,
            scale=self.scale,
            window=self.window,
            sinks=self.sinks,
            out=self._heads_buffer("attended", rows, self.query_heads),
        )
        if self.has_gate:
            formulas.sigmoid_gated(attended, heads[:, 1 : 2 * self.query_heads : 2], out=attended)
        return attended.flatten(1)

    def split_heads(self, heads: torch.Tensor, batch: Batch) -> Heads:
        """From the result of `qkv`: normalised and rotated."""
        step = 2 if self.has_gate else 1
        first_key = step * self.query_heads
        query, key, value = heads.tensor_split((first_key, first_key + self.key_heads), dim=1)
        parts = [query[:, ::step], key, value if value.shape[1] else key]
        turning = heads[:, : first_key + self.key_heads]
        if self.head_norms:
            counts = self.query_heads, self.key_heads, self.key_heads
            normed = self._heads_buffer("normed heads", len(heads), sum(counts))
            outs = normed.split_with_sizes(counts, dim=1)[: len(self.head_norms)]
            normalize(parts, self.head_norms, outs)
            parts[: len(outs)], turning = outs, normed[:, : sum(counts[:2])]
        if self.rope is None:
            return parts
        if self.query_rope is None and (self.head_norms or not self.has_gate):
            self.rope.rotate(turning, batch)
        else:
            (self.query_rope or self.rope).rotate(parts[0], batch)
            self.rope.rotate(parts[1], batch)
        return parts

    def _heads_buffer(self, name: str, rows: int, heads: int) -> torch.Tensor:
        return self.buffers.get(name, heads * self.head_dim)[:rows].view(rows, heads, self.head_dim)


def normalize(
    parts: Sequence[torch.Tensor], norms: Sequence[ops.RmsNorm], outs: Sequence[torch.Tensor]
) -> None:
    """Write each part that has a norm to its `out`, all in one launch."""
    each_part = zip(parts, norms, outs, strict=False)
    formulas.run_together(
        *(formulas.rms_normed.bind(x, *norm, x.shape[-1], out=out) for x, norm, out in each_part)
    )
