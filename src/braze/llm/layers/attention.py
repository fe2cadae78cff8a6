"""Grouped-query attention over the paged cache."""

from dataclasses import dataclass

import torch

from braze import ops
from braze.llm.cache.spec import PAGE_SIZE, CacheSpec
from braze.llm.cache.storage import PagedCache
from braze.llm.layers.batch import Batch
from braze.llm.layers.buffers import Buffers
from braze.llm.layers.projection import Output, Projection
from braze.llm.layers.rope import Rope


@dataclass(frozen=True, slots=True)
class Attention:
    norm: ops.RmsNorm
    qkv: Projection
    head_norms: list[ops.RmsNorm]  # of queries and of keys, or none
    output: Output
    rope: Rope
    query_heads: int
    key_heads: int
    head_dim: int
    window: int | None
    buffers: Buffers
    scale: float | None = None

    @property
    def cache_spec(self) -> CacheSpec:
        heads, size = self.key_heads, self.head_dim
        keys, values = (heads, size, PAGE_SIZE), (heads, PAGE_SIZE, size)
        return CacheSpec.paged(keys, values, window=self.window)

    @property
    def weight_bytes(self) -> int:
        return self.qkv.nbytes + self.output.projection.nbytes

    def mix(self, hidden: torch.Tensor, batch: Batch, cache: PagedCache) -> torch.Tensor:
        rows, width = len(hidden), self.qkv.out_features
        keys, values = cache.tensors
        first_key, first_value = self.query_heads, self.query_heads + self.key_heads
        qkv = self.qkv(hidden, self.buffers.get("qkv", width)[:rows], norm=self.norm)
        heads = qkv.view(rows, -1, self.head_dim)
        query, key, value = heads.tensor_split((first_key, first_value), dim=1)
        if self.head_norms:
            # Only all heads together form evenly spaced rows, so each norm covers them all.
            normed = self.buffers.get("normed qkv", width)[:rows].view(heads.shape)
            key = ops.rms_norm(heads, *self.head_norms[1], out=normed)[:, first_key:first_value]
            self.rope.rotate(key, batch)
            ops.write_kv(key, value, keys, values, cache.slots)
            query = ops.rms_norm(heads, *self.head_norms[0], out=normed)[:, :first_key]
            self.rope.rotate(query, batch)
        else:
            self.rope.rotate(heads[:, :first_value], batch)
            ops.write_kv(key, value, keys, values, cache.slots)
        attended = self.buffers.get("attended", first_key * self.head_dim)[:rows]
        ops.paged_attention(
            query,
            keys,
            values,
            cache.page_table,
            batch.query_starts,
            batch.context_lengths,
            scale=self.scale,
            window=self.window,
            out=attended.view(query.shape),
        )
        return attended
