"""Linear layers and embeddings, and the splits that say which part of a weight is held."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from braze import ops
from braze.llm.layers.batch import Span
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


@dataclass(frozen=True, slots=True)
class Projection:
    """A linear layer. If its inputs are a `Split`, its results are still those of the whole."""

    weight: ops.PackedWeight
    bias: torch.Tensor | None = None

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
        weight = self.weight
        return ops.linear(
            x, weight, self.bias, norm=norm, activation=activation, gated=weight.gated, out=out
        )

    def accumulate(self, x: torch.Tensor, hidden: torch.Tensor, output: "Output") -> None:
        """Add the product to `hidden`, after the norm and the scale of `output`."""
        if output.norm is None and output.scale == 1:
            ops.linear(x, self.weight, self.bias, residual=hidden, out=hidden)
            return
        update = self(x, output.scratch[: len(x)])
        if output.norm is not None:
            ops.rms_norm(update, *output.norm, out=update)
        scaled_sum(update, output.scale, hidden, out=hidden)


class Projections:
    """Makes a model's projections, and knows which part of each named weight they hold."""

    def __init__(self) -> None:
        self.splits: dict[str, tuple[Split, Split]] = {}  # of the outputs and the inputs

    def add(
        self,
        weight: ops.PackedWeight,
        bias: torch.Tensor | None,
        outputs: Mapping[str, Dimension],
        inputs: Dimension,
    ) -> Projection:
        """`weight` holds the rows of `outputs` (name: width), in that order."""
        self.splits |= {name: (as_split(rows), as_split(inputs)) for name, rows in outputs.items()}
        return Projection(weight, bias)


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
