"""Linear layers and embeddings, and the splits that say which part of a weight is held."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from braze import ops
from braze.llm.layers.batch import Span
from braze.llm.layers.lora import Adapters, LoraLayer
from braze.ops import formulas
from braze.ops.lora import linear_with_updates
from braze.ops.scaling import scaled_sum


class Split(NamedTuple):
    """A dimension of a weight that may be divided, and the run of it that is held here.

    A layer gets one from `WeightLoader.heads` or `columns`, and gives it in place of a size. A
    dimension that is given as a plain number is never divided.
    """

    own: range
    whole: int

    @property
    def size(self) -> int:
        return len(self.own)

    def times(self, width: int) -> "Split":
        """The same split of a dimension in which each item, such as a head, is `width` wide."""
        return Split(range(self.own.start * width, self.own.stop * width), self.whole * width)


Dimension = int | Split


def as_split(dimension: Dimension) -> Split:
    return dimension if isinstance(dimension, Split) else Split(range(dimension), dimension)


Rows = Dimension | list[Split]
"""A weight's first dimension. Of a fused weight, several runs of it may be held."""


def fused(*dimensions: Dimension) -> list[Split]:
    """Each of `dimensions` as a part of one in which they lie end to end, as in `qkv_proj`."""
    splits, parts, start = [as_split(each) for each in dimensions], [], 0
    total = sum(each.whole for each in splits)
    for own, whole in splits:
        parts.append(Split(range(start + own.start, start + own.stop), total))
        start += whole
    return parts


def runs_of(rows: Rows) -> list[Split]:
    return rows if isinstance(rows, list) else [as_split(rows)]


@dataclass(frozen=True, slots=True)
class Projection:
    """A linear layer. If its inputs are a `Split`, its results are still those of the whole."""

    weight: ops.PackedWeight
    bias: torch.Tensor | None = None
    lora: LoraLayer | None = None

    @property
    def out_features(self) -> int:
        return self.weight.out_features

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes

    def __call__(
        self,
        x: torch.Tensor,
        out: torch.Tensor,
        *,
        norm: ops.RmsNorm | None = None,
        activation: str | None = None,
    ) -> torch.Tensor:
        return self.multiply(x, self.biases(x, norm), out, norm=norm, activation=activation)

    def biases(self, x: torch.Tensor, norm: ops.RmsNorm | None = None) -> torch.Tensor | None:
        """The bias. In a step with adapters, a matrix: for each row, the bias plus its update."""
        updates = None if self.lora is None else self.lora.updates(x, self.bias, norm)
        return self.bias if updates is None else updates

    def multiply(
        self, x: torch.Tensor, biases: torch.Tensor | None, out: torch.Tensor, **options: Any
    ) -> torch.Tensor:
        """`options` are those of `ops.linear`."""
        if biases is not None and biases.ndim == 2:
            return linear_with_updates(x, self.weight, biases, out=out, **options)
        return ops.linear(x, self.weight, biases, gated=self.weight.gated, out=out, **options)

    def accumulate(self, x: torch.Tensor, hidden: torch.Tensor, output: "Output") -> None:
        """Add the product to `hidden`, after the norm and the scale of `output`."""
        if output.norm is None and output.scale == 1:
            self.multiply(x, self.biases(x), hidden, residual=hidden)
            return
        update = self(x, output.scratch[: len(x)])
        if output.norm is None:
            scaled_sum(update, output.scale, hidden, out=hidden)
        else:
            width = hidden.shape[1]
            formulas.add_rms_normed(hidden, update, *output.norm, width, output.scale, out=hidden)


class Projections:
    """Makes a model's projections, each with a place for the adapters of the part that it holds."""

    def __init__(self) -> None:
        self.shapes: dict[str, tuple[int, int]] = {}  # of each named weight, whole
        self.adapters = Adapters()

    def add(
        self,
        weight: ops.PackedWeight,
        bias: torch.Tensor | None,
        outputs: Mapping[str, Rows],
        inputs: Dimension,
    ) -> Projection:
        """`weight` holds the rows of `outputs` (name: width), in that order."""
        splits, columns = {name: runs_of(rows) for name, rows in outputs.items()}, as_split(inputs)
        self.shapes |= {name: (runs[0].whole, columns.whole) for name, runs in splits.items()}
        own = {name: [each.own for each in runs] for name, runs in splits.items()}
        return Projection(weight, bias, self.adapters.add_layer(own, columns.own, weight.device))


@dataclass(frozen=True, slots=True)
class Output:
    """A block's last projection, which writes to the residual stream."""

    projection: Projection
    scratch: torch.Tensor
    norm: ops.RmsNorm | None = None
    scale: float = 1.0

    def __call__(self, x: torch.Tensor, hidden: torch.Tensor) -> None:
        self.projection.accumulate(x, hidden, self)


@dataclass(frozen=True, slots=True)
class Embedding:
    table: ops.PackedWeight

    def prepare(self, spans: Sequence[Span]) -> None:
        """Get ready for a step, outside its graph."""

    def __call__(self, token_ids: torch.Tensor, out: torch.Tensor) -> None:
        ops.embedding(token_ids, self.table, out=out)
