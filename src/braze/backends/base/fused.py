"""The call that runs `expr` programs over strided tensors."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from braze.backends.base.calls import Call
from braze.expr import Program


class Piece(NamedTuple):
    """A program, whose inputs are `tensors` and then `scalars` (float32 or int64)."""

    program: Program
    tensors: tuple[Tensor, ...]
    scalars: tuple[float, ...]


@dataclass(frozen=True)
class Fused(Call):
    """Independent programs, run in one launch. The outputs are those of each piece in turn.

    A piece's tensors and outputs have one shape, of two or more dimensions, and unlike those of
    other calls they may have any strides. Rows lie along the last dimension. An output that has
    one value a row may have a last dimension of 1 instead.
    """

    pieces: tuple[Piece, ...]

    def tensors(self) -> Iterator[Tensor]:
        for piece in self.pieces:
            yield from piece.tensors
