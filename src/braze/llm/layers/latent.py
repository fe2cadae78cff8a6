"""Multi-head latent attention (MLA), over a cache that holds one compressed vector a token."""

from dataclasses import dataclass

import torch

from braze import ops
from braze.llm.cache.spec import PAGE_SIZE, CacheSpec
from braze.llm.cache.storage import PagedCache
from braze.llm.layers.batch import Batch
from braze.llm.layers.buffers import Buffers
from braze.llm.layers.projection import Output, Projection
from braze.llm.layers.rope import Rope
from braze.ops.experts import head_linear
from braze.ops.scaling import scaled_sum


@dataclass(frozen=True, slots=True)
class LatentAttention:
    """A token's cache entry is its latent and then the rotary part of its key, for all heads.

    Keys and values are never expanded. Queries are mapped to the latents' space, and results out of
    it, in prefill as in decode, so a row's result does not depend on how its prompt was cut.
    """

    norm: ops.RmsNorm
    compress: Projection  # to the compressed query, if there is one, and the cache entry
    query_norm: ops.RmsNorm | None  # of the compressed query
    query: Projection  # from the compressed query, or else from the layer's input
    latent_norm: ops.RmsNorm
    absorb: ops.PackedWeight  # for each head, from a query's unrotated part to a latent
    expand: ops.PackedWeight  # for each head, from a latent to a value
    output: Output
    rope: Rope
    heads: int
    rope_dim: int
    value_dim: int
    scale: float
    buffers: Buffers

    @property
    def cache_spec(self) -> CacheSpec:
        return CacheSpec.paged((1, self.expand.in_features + self.rope_dim, PAGE_SIZE))

    @property
    def weight_bytes(self) -> int:
        parts = self.compress, self.query, self.absorb, self.expand, self.output.projection
        return sum(part.nbytes for part in parts)

    def mix(self, hidden: torch.Tensor, batch: Batch, cache: PagedCache) -> torch.Tensor:
        def buffer(name: str, heads: int, size: int) -> torch.Tensor:
            return self.buffers.get(name, heads * size)[: len(hidden)].view(-1, heads, size)

        (entries,), rank, unrotated = (
            cache.tensors,
            self.expand.in_features,
            self.absorb.in_features,
        )
        size = rank + self.rope_dim
        compressed = buffer("compressed", 1, self.compress.out_features)
        self.compress(hidden, compressed[:, 0], norm=self.norm)
        entry = compressed[..., -size:]
        ops.rms_norm(entry[:, 0, :rank], *self.latent_norm, out=entry[:, 0, :rank])
        self.rope.rotate(entry[..., rank:], batch)
        ops.write_kv(entry, None, entries, None, cache.slots)

        query = buffer("query", self.heads, unrotated + self.rope_dim)
        source = hidden if self.query_norm is None else compressed[:, 0, :-size]
        self.query(source, query.flatten(1), norm=self.query_norm or self.norm)
        absorbed = buffer("absorbed query", self.heads, size)
        head_linear(query[..., :unrotated], self.absorb, rank, out=absorbed[..., :rank])
        scaled_sum(query.flatten(0, 1)[:, unrotated:], 1.0, out=absorbed.flatten(0, 1)[:, rank:])
        self.rope.rotate(absorbed[..., rank:], batch)

        latents = ops.paged_attention(
            absorbed,
            entries,
            None,
            cache.page_table,
            batch.query_starts,
            batch.context_lengths,
            scale=self.scale,
            value_size=rank,
            out=buffer("attended latents", self.heads, rank),
        )
        attended = buffer("attended", self.heads, self.value_dim)
        return head_linear(latents, self.expand, self.value_dim, out=attended).flatten(1)
