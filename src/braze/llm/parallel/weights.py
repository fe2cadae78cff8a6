"""Reads one rank's part of each tensor, so that a family loads as if the model were that narrow."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from braze import ops
from braze.llm.models.mixture import MixtureConfig
from braze.llm.parallel.layout import Shard
from braze.llm.weights import WeightLoader
from braze.ops.experts import Experts, pack_experts

_ROW_PARALLEL = ("o_proj", "down_proj")


@dataclass(frozen=True)
class ShardLoader(WeightLoader):
    shard: Shard

    def layers(self, count: int) -> range:
        return self.shard.layers

    def read(self, name: str, *shape: int) -> torch.Tensor:
        """`shape` is that of this rank's part."""
        layer, kind = name.split(".")[-2:]
        cut = self._cut(layer)
        if cut is None:
            return super().read(name, *shape)
        own, whole = cut
        if layer not in _ROW_PARALLEL:
            return self._part(name, (whole, *shape[1:]), own)
        if kind == "weight":
            return self._part(name, (shape[0], whole), range(shape[0]), own)
        # The ranks' products are summed, so only one of them may add the bias.
        return super().read(name, *shape) * (self.shard.index == 0)

    def tables(
        self, rows: int, width: int, *, tied: bool
    ) -> tuple[ops.PackedWeight, ops.PackedWeight]:
        """A split table ends in a row of zeros, for other ranks' tokens. An unused one is empty."""
        shard = self.shard

        def read(name: str, is_used: bool) -> torch.Tensor:
            if not is_used:
                return torch.empty(0, width, device=self.device)
            return self._part(name, (rows, width), shard.vocabulary)

        def pack(matrix: torch.Tensor) -> ops.PackedWeight:
            padded = F.pad(matrix, (0, 0, 0, 1)) if shard.splits_vocabulary else matrix
            return ops.pack_weight(padded, self.table_format)

        embedding_name, head_name = self.table_names(tied=tied)
        matrix = read(embedding_name, shard.is_first)
        embedding = pack(matrix)
        holds_both = shard.is_first and shard.is_last
        if holds_both and head_name == embedding_name:
            return embedding, embedding
        head = read(head_name, shard.is_last)
        if holds_both and tied:
            if head.to(matrix).equal(matrix):
                return embedding, embedding
            self.warn_of_untied_head()
        return embedding, pack(head)

    def experts(self, names: list[str], count: int, hidden: int, inner: int) -> Experts:
        config = self.shard.config
        inner = config.expert_width if isinstance(config, MixtureConfig) else inner
        own, columns, rows = self.shard.experts(count), self.shard.columns(inner), range(hidden)
        if len(names) == 2:
            ups = range(inner + columns.start, inner + columns.stop)
            shape = count, 2 * inner, hidden
            halves = [self._part(names[0], shape, own, half) for half in (columns, ups)]
            down = self._part(names[1], (count, hidden, inner), own, rows, columns)
        else:
            halves = [
                torch.stack([self._part(name.format(n), (inner, hidden), columns) for n in own])
                for name in names[:2]
            ]
            down = torch.stack(
                [self._part(names[2].format(n), (hidden, inner), rows, columns) for n in own]
            )
        return pack_experts(torch.cat(halves, 1), down, self.quantization)

    def _cut(self, layer: str) -> tuple[range, int] | None:
        """This rank's run of the dimension along which a layer is split, and its whole size."""
        config, (queries, keys) = self.shard.config, self.shard.heads
        size = config.head_dim
        if layer in ("q_proj", "o_proj"):
            return range(queries.start * size, queries.stop * size), config.query_width
        if layer in ("k_proj", "v_proj"):
            return range(keys.start * size, keys.stop * size), config.key_width
        if layer in ("gate_proj", "up_proj", "down_proj"):
            return self.shard.columns(config.intermediate_size), config.intermediate_size
        return None

    def _part(self, name: str, shape: tuple[int, ...], *runs: range) -> torch.Tensor:
        return self.checkpoint.read_part(name, shape, runs).to(self.device)
