"""Loads one rank's part of a model, by the splits that its layers declare."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import torch

from braze import ops, settings
from braze.distributed.reducers import Finish
from braze.errors import ArgumentError
from braze.llm.layers.loader import WeightLoader
from braze.llm.layers.mixture import Mixture, Routed
from braze.llm.layers.packed import PackedWeights
from braze.llm.layers.projection import Dimension, Embedding, Projection, Rows, Split
from braze.llm.limits import MAX_STEP_SEQUENCES, MAX_STEP_TOKENS
from braze.llm.parallel.layers import (
    ParallelMixture,
    Replicas,
    RowParallel,
    VocabParallelEmbedding,
    VocabParallelHead,
)
from braze.llm.parallel.layout import split, split_heads
from braze.llm.parallel.mesh import Mesh
from braze.llm.sources.checkpoint import Checkpoint
from braze.llm.sources.config import ModelConfig


class ShardLoader(WeightLoader):
    def __init__(
        self,
        checkpoint: Checkpoint,
        quantization: str,
        config: ModelConfig,
        mesh: Mesh,
        packed: PackedWeights,
    ) -> None:
        super().__init__(checkpoint, quantization, mesh.device, packed)
        self._shard, self._reducer = mesh.shard, mesh.tensor_reducer
        self._uses_tables = self._shard.is_first, self._shard.is_last
        self._last_cached_layer = config.last_cached_layer
        self.replicas = None
        if mesh.expert_reducer is not None:
            shape = 2, self._shard.layout.data * MAX_STEP_TOKENS, config.hidden_size
            pooled, zeros = torch.zeros(shape, dtype=torch.float32, device=self.device)
            self.replicas = Replicas(mesh.expert_reducer, self._shard.replica, pooled, zeros)

    def _held_layers(self, count: int) -> range:
        return split(count, self._shard.layout.pipeline)[self._shard.stage]

    def columns(self, width: int) -> Split:
        """Whole blocks where possible, so that nothing is padded."""
        ranks, stored = self._tensor_ranks(width, "columns"), self.checkpoint.column_multiple
        both = math.lcm(self.format.column_multiple, stored)
        runs = split(width, ranks, both if width >= both * ranks else stored)
        return Split(runs[self._shard.index], width)

    def heads(self, count: int, groups: int) -> tuple[Split, Split]:
        heads, keys = split_heads(count, groups, self._tensor_ranks(count, "heads"))[
            self._shard.index
        ]
        return Split(heads, count), Split(keys, groups)

    @property
    def sum_over_ranks(self) -> Callable[[torch.Tensor, torch.Tensor], None] | None:
        reducer = self._reducer
        return None if reducer is None else lambda x, out: reducer.reduce(x, Finish(out))

    def _part(
        self,
        weight: ops.PackedWeight,
        bias: torch.Tensor | None,
        outputs: Mapping[str, Rows],
        inputs: Dimension,
    ) -> Projection:
        plain = super()._part(weight, bias, outputs, inputs)
        if self._reducer is None or not isinstance(inputs, Split):
            return plain
        return RowParallel.of(plain, self._reducer, is_first=self._shard.index == 0)

    def tables(self, rows: int, width: int, *, tied: bool) -> tuple[Embedding, Projection]:
        reducer = self._reducer
        if reducer is None or not settings.current().shard_embedding:
            return super().tables(rows, width, tied=tied)
        vocabulary = self.columns(rows)
        table, head = self._tables(vocabulary, width, tied=tied, zero_row=True)
        tokens = torch.zeros(MAX_STEP_TOKENS, dtype=torch.int32, device=self.device)
        shape = MAX_STEP_SEQUENCES if self._shard.is_last else 0, rows + 1
        zeros = torch.zeros(shape, dtype=torch.float32, device=self.device)
        return (
            VocabParallelEmbedding(table, vocabulary.own, reducer, tokens),
            VocabParallelHead(head, vocabulary=vocabulary.own, reducer=reducer, zeros=zeros),
        )

    def _held_experts(self, count: int) -> Split:
        if self.replicas is None:
            return super()._held_experts(count)
        return Split(split(count, self._shard.layout.data)[self._shard.replica], count)

    def _place(self, layer: int, mixture: Mixture) -> Routed:
        only_outputs = layer >= self._last_cached_layer
        if self.replicas is None:
            return (
                mixture
                if self._reducer is None
                else ParallelMixture(mixture, self._reducer, None, only_outputs)
            )
        first = self._held_experts(mixture.router.weight.out_features).own.start
        pooled = replace(mixture, first_expert=first, most_rows=len(self.replicas.pooled))
        block = ParallelMixture(pooled, self._reducer, self.replicas, only_outputs)
        self.replicas.mixtures.append(block)
        return block

    def _tensor_ranks(self, most: int, things: str) -> int:
        count = self._shard.layout.tensor
        if count > most:
            raise ArgumentError(
                f"tensor_parallel_size is {count}, but a layer has only {most} {things}"
            )
        return count
