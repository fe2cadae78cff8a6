"""Turns a checkpoint's tensors into packed layers as they are read."""

from collections.abc import Callable, Mapping, Sequence

import torch

from braze import ops
from braze.errors import ModelError, OutOfMemoryError, warn_once
from braze.llm.layers.blocks import Mlp
from braze.llm.layers.buffers import Buffers
from braze.llm.layers.mixture import Mixture, Router
from braze.llm.layers.projection import (
    Dimension,
    Embedding,
    Output,
    Projection,
    Projections,
    Split,
    as_split,
)
from braze.llm.sources.checkpoint import Checkpoint
from braze.llm.sources.config import Activation, ModelConfig
from braze.runtime.devices import free_bytes

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_COMPARED_ELEMENTS = 1 << 20
_PADDING_ROOM = 1.08  # Packed matrices are padded, and bring their columns' balance.


class WeightLoader:
    """Loads the whole of every layer. Families ask it which part of each `Split` to work with."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        format: ops.WeightFormat,
        device: torch.device,
        on_read: Callable[[int], None] = lambda _elements: None,
    ) -> None:
        self.checkpoint, self.format, self.device = checkpoint, format, device
        self.buffers = Buffers(device)
        self.projections = Projections()
        self._on_read = on_read

    def check_fits(self, config: ModelConfig, share: float = 1.0) -> None:
        """Refuse a model that would not fit, before any of it is read. We hold `share` of it."""
        packed, largest, widest = 0.0, 0, 0
        for name, (count, stored) in self.checkpoint.sizes().items():
            is_table = name in (_EMBEDDING, _HEAD)
            format = ops.weight_format(self.format.table_format) if is_table else self.format
            if name.startswith("visual."):  # A vision tower runs in float32.
                packed += 4 * count
            elif format.bits_per_weight is None:
                packed += stored
            else:
                packed += count * format.bits_per_weight / 8 * _PADDING_ROOM
            if stored > largest:
                largest, widest = stored, stored // count
        # The largest tensor is held whole while it is packed, and a layer's experts twice over.
        needed = (packed + max(largest, 2 * config.stacked_weights * widest)) * share
        free = free_bytes(self.device)
        if needed > free:
            raise OutOfMemoryError(
                f"the model needs {needed / 1e6:,.1f} MB with quantization={self.format.name!r}, "
                f"but {self.device} has {free / 1e6:,.1f} MB free"
            )

    def layers(self, count: int) -> range:
        """Which of a model's `count` layers to load."""
        return range(count)

    def columns(self, width: int) -> Split:
        """A dimension whose items do not depend on each other, such as an MLP's inner one."""
        return Split(range(width), width)

    def heads(self, count: int, groups: int) -> tuple[Split, Split]:
        """`count` heads, and the `groups` of keys that they share. A head stays with its group."""
        return Split(range(count), count), Split(range(groups), groups)

    def read(self, name: str, *dimensions: Dimension) -> torch.Tensor:
        """The tensor `name`, cut to our part of each `Split`."""
        splits = [as_split(each) for each in dimensions]
        shape = tuple(each.whole for each in splits)
        tensor = self.checkpoint.read(name, shape, [each.own for each in splits])
        self._on_read(tensor.numel())
        return tensor.to(self.device)

    def norm(self, name: str, width: int, eps: float) -> ops.RmsNorm:
        return ops.RmsNorm(self.read(f"{name}.weight", width).float(), eps)

    def projection(
        self,
        outputs: Mapping[str, Dimension],
        inputs: Dimension,
        *,
        bias: bool = False,
        gated: bool = False,
    ) -> Projection:
        """One layer that computes all of `outputs` (name: width) side by side."""
        weight = _join([self.read(f"{name}.weight", n, inputs) for name, n in outputs.items()])
        packed = ops.pack_weight(weight, self.format, gated=gated)
        biases = [self.read(f"{name}.bias", n).float() for name, n in outputs.items() if bias]
        return self.projections.add(packed, _join(biases) if bias else None, outputs, inputs)

    def output(self, name: str, hidden: int, inputs: Dimension, *, bias: bool = False) -> Output:
        """A block's last projection."""
        projection = self.projection({name: hidden}, inputs, bias=bias)
        return Output(projection, self.buffers.get("update", hidden))

    def tables(self, rows: int, width: int, *, tied: bool) -> tuple[Embedding, Projection]:
        """The embedding and the output head."""
        embedding_name, head_name = self._table_names(tied=tied)
        matrix = self.read(embedding_name, rows, width)
        table = ops.pack_weight(matrix, self.format.table_format)
        if head_name == embedding_name or (tied and self._holds_copy(head_name, matrix)):
            return Embedding(table), Projection(table)
        if tied:
            self._warn_of_untied_head()
        del matrix
        head = ops.pack_weight(self.read(head_name, rows, width), self.format.table_format)
        return Embedding(table), Projection(head)

    def mixture(
        self,
        layer: int,
        names: Sequence[str],
        width: int,
        norm: ops.RmsNorm,
        router: Router,
        activation: Activation,
    ) -> Mlp:
        """A mixture of experts that are each `width` wide.

        `names` are the stacked gate_up and down, or else each expert's gate, up and down, with
        `{}` for its number.
        """
        count, hidden = router.weight.shape
        experts = self._experts(names, as_split(count), hidden, self.columns(width))
        return Mixture(norm, router, experts, activation, self.buffers)

    def _experts(
        self, names: Sequence[str], count: Split, hidden: int, inner: Split
    ) -> ops.Experts:
        if len(names) == 3:
            halves = (name.format(expert) for expert in count.own for name in names[:2])
            gate_up = torch.stack([self.read(name, inner, hidden) for name in halves])
            down = torch.stack([self.read(names[2].format(n), hidden, inner) for n in count.own])
            return ops.pack_experts(gate_up.view(count.size, -1, hidden), down, self.format)
        (own, whole), both = inner, 2 * inner.whole
        ups = range(whole + own.start, whole + own.stop)
        runs = [range(both)] if inner.size == whole else [own, ups]
        gate_up = _join([self.read(names[0], count, Split(run, both), hidden) for run in runs], 1)
        return ops.pack_experts(gate_up, self.read(names[1], count, hidden, inner), self.format)

    def _holds_copy(self, name: str, matrix: torch.Tensor) -> bool:
        """Whether the tensor `name` equals `matrix`. It is read a piece at a time."""
        rows, width = matrix.shape
        step = max(_COMPARED_ELEMENTS // width, 1)
        runs = (range(first, min(first + step, rows)) for first in range(0, rows, step))
        return all(
            self.read(name, Split(run, rows), width).to(matrix).equal(matrix[run.start : run.stop])
            for run in runs
        )

    def _table_names(self, *, tied: bool) -> tuple[str, str]:
        """Of the embedding and the head. A tied pair is stored under either name, or both."""
        if _HEAD in self.checkpoint:
            return _HEAD if tied and _EMBEDDING not in self.checkpoint else _EMBEDDING, _HEAD
        if not tied:
            raise ModelError(
                f"{self.checkpoint.path} holds no {_HEAD}, but tie_word_embeddings is not true "
                "in config.json"
            )
        return _EMBEDDING, _EMBEDDING

    def _warn_of_untied_head(self) -> None:
        warn_once(
            f"tie_word_embeddings is true, but {self.checkpoint.path} holds an {_HEAD} "
            "that differs from the embedding; using that head"
        )


def _join(tensors: list[torch.Tensor], dim: int = 0) -> torch.Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, dim)
