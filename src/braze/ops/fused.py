"""Running `expr` programs. Fusion is the caller, so this operator is not public."""

from collections.abc import Sequence
from itertools import islice

from torch import Tensor

from braze.backends.base.fused import Fused, Piece
from braze.errors import ArgumentError
from braze.ops import dispatch


def run_programs(pieces: Sequence[Piece], outs: Sequence[Tensor]) -> None:
    """Write the outputs of each piece in turn to `outs`, which share no memory with an input."""
    if len(outs) != sum(len(piece.program.outputs) for piece in pieces):
        raise ArgumentError(f"{len(outs)} tensors do not match the programs' outputs")
    remaining = iter(outs)
    for piece in pieces:
        _check_shapes(piece.tensors, list(islice(remaining, len(piece.program.outputs))))
    dispatch.backend_for(outs[0].device).run(Fused(tuple(pieces)), outs)


def _check_shapes(inputs: Sequence[Tensor], outs: Sequence[Tensor]) -> None:
    if not inputs or inputs[0].ndim < 2 or not inputs[0].numel():
        raise ArgumentError("a program needs an input with two or more dimensions, and elements")
    shape = inputs[0].shape
    if any(tensor.shape != shape for tensor in inputs):
        raise ArgumentError(f"a program's inputs must all have the shape {list(shape)}")
    if any(out.shape not in (shape, (*shape[:-1], 1)) for out in outs):
        raise ArgumentError(f"a program's outputs must be {list(shape)}, or have one value a row")
