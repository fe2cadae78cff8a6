"""Loads one rank's part of a model, by the splits that its layers declare."""

import math
from collections.abc import Mapping, Sequence

import torch

from braze import ops, settings
from braze.errors import ArgumentError
from braze.llm.layers.blocks import Mlp
from braze.llm.layers.loader import WeightLoader
from braze.llm.layers.mixture import Mixture, Router
from braze.llm.layers.packed import PackedWeights
from braze.llm.layers.projection import Dimension, Embedding, Projection, Split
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
from braze.llm.sources.config import Activation, ModelConfig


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
        self._last_layer = config.num_hidden_layers - 1
        self.replicas = None
        if mesh.expert_reducer is not None:
            shape = 2, self._shard.layout.data * MAX_STEP_TOKENS, config.hidden_size
            pooled, zeros = torch.zeros(shape, dtype=torch.float32, device=self.device)
            self.replicas = Replicas(mesh.expert_reducer, self._shard.replica, pooled, zeros)

    def layers(self, count: int) -> range:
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

    def _part(
        self,
        weight: ops.PackedWeight,
        bias: torch.Tensor | None,
        outputs: Mapping[str, Dimension],
        inputs: Dimension,
    ) -> Projection:
        plain = super()._part(weight, bias, outputs, inputs)
        if self._reducer is None or not isinstance(inputs, Split):
            return plain
        return RowParallel.of(plain, self._reducer, is_first=self._shard.index == 0)

    def tables(self, rows: int, width: int, *, tied: bool) -> tuple[Embedding, Projection]:
        """A stage that does not use a table gets an empty one."""
        reducer = self._reducer if settings.current().shard_embedding else None
        vocabulary = Split(range(rows), rows) if reducer is None else self.columns(rows)
        used, is_split = (self._shard.is_first, self._shard.is_last), reducer is not None
        table, head = self._tables(vocabulary, width, tied=tied, used=used, zero_row=is_split)
        if reducer is None:
            return Embedding(table), Projection(head)
        tokens = torch.zeros(MAX_STEP_TOKENS, dtype=torch.int32, device=self.device)
        shape = MAX_STEP_SEQUENCES if self._shard.is_last else 0, rows + 1
        zeros = torch.zeros(shape, dtype=torch.float32, device=self.device)
        return (
            VocabParallelEmbedding(table, vocabulary.own, reducer, tokens),
            VocabParallelHead(head, vocabulary=vocabulary.own, reducer=reducer, zeros=zeros),
        )

    def mixture(
        self,
        layer: int,
        names: Sequence[str],
        width: int,
        norm: ops.RmsNorm,
        router: Router,
        activation: Activation,
    ) -> Mlp:
        if self._reducer is None and self.replicas is None:
            return super().mixture(layer, names, width, norm, router, activation)
        count, hidden = router.weight.shape
        sharers = 1 if self.replicas is None else self._shard.layout.data
        own = split(count, sharers)[0 if self.replicas is None else self._shard.replica]
        experts = self._experts(names, Split(own, count), hidden, self.columns(width))
        rows = sharers * MAX_STEP_TOKENS
        mixture = Mixture(norm, router, experts, activation, self.buffers, own.start, rows)
        return ParallelMixture(mixture, self._reducer, self.replicas, layer == self._last_layer)

    def _tensor_ranks(self, most: int, things: str) -> int:
        count = self._shard.layout.tensor
        if count > most:
            raise ArgumentError(
                f"tensor_parallel_size is {count}, but a layer has only {most} {things}"
            )
        return count
