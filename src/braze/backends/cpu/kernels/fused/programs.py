"""The kernel that runs `expr` programs over tensors of any sizes and strides."""

from collections.abc import Sequence
from functools import reduce
from itertools import islice
from operator import mul
from typing import NamedTuple

import torch
from torch import Tensor

from braze.backends.base.fused import Fused
from braze.backends.cpu.arguments import Workspace
from braze.backends.cpu.kernels.fused.passes import Access, RowPlan, plan_row
from braze.backends.cpu.kernels.fused.rows import Row, RowWriter
from braze.backends.cpu.language import Array, Kernel, Value, Var, minimum, where
from braze.backends.cpu.launch import kernel
from braze.runtime.arithmetic import cdiv

# Pieces take turns in slices of about this many elements, so what they share is still in cache.
_SLICE = 16384
# Rows longer than a slice are cut at multiples of this, unless they are reduced.
_CUT = 64


class Operands(NamedTuple):
    """A piece's arguments. Each array has an extra last dimension of 1, which frees its strides."""

    inputs: tuple[Array, ...]
    scalars: tuple[Value, ...]
    outputs: tuple[Array, ...]


def _access(tensor: Tensor) -> Access:
    return Access(0 if tensor.shape[-1] == 1 else min(tensor.stride(-1), 2))


def launch(call: Fused, outs: Sequence[Tensor]) -> None:
    remaining = iter(outs)
    operands, plans, elements, kept, width = [], [], 0, 0, 0
    for program, inputs, scalars in call.pieces:
        outputs = tuple(islice(remaining, len(program.outputs)))
        plan = plan_row(program, tuple(map(_access, inputs)), tuple(map(_access, outputs)))
        plans.append(plan)
        arrays = [tuple(each.unsqueeze(-1) for each in group) for group in (inputs, outputs)]
        operands.append(Operands(arrays[0], scalars, arrays[1]))  # type: ignore[arg-type]
        elements += inputs[0].numel()
        if plan.kept:
            kept, width = max(kept, len(plan.kept)), max(width, inputs[0].shape[-1])
    # Saved rows are written in whole vectors.
    saved = Workspace(torch.int64, (1, kept, width + -width % 16 + 8), per_thread=True)
    fused(tuple(operands), saved, cdiv(elements, _SLICE), plans=tuple(plans), quick=True)


@kernel
def fused(
    k: Kernel,
    pieces: tuple[Operands, ...],
    saved: Array,
    slices: Value,
    *,
    plans: tuple[RowPlan, ...],
) -> None:
    """Threads share out the slices. Each takes the same fraction of every piece."""
    with k.parallel(slices) as index:
        for piece, plan in zip(pieces, plans, strict=True):
            shape = piece.inputs[0]
            width = shape.size(-2)
            elements = reduce(mul, shape.shape)
            unit = width if plan.reduces else where(width > _SLICE, _CUT, width)
            units = (elements + unit - 1) // unit
            first, stop = (
                minimum(units * n // slices * unit, elements) for n in (index, index + 1)
            )
            _run_range(k, piece, plan, saved.at(k.thread), first, stop)


def _run_range(
    k: Kernel, piece: Operands, plan: RowPlan, saved: Array, first: Value, stop: Value
) -> None:
    """Compute the elements from `first` up to `stop`, counted in row-major order."""
    *outer, height, width, _ = piece.inputs[0].shape
    done = Var(first)
    with k.repeat(lambda: done.value < stop):
        # Dividing is slow, so it is done once for each run of rows in the last outer dimension.
        rows = done.value // width
        column, row, rest = Var(done.value % width), Var(rows % height), rows // height
        place: list[Value] = []
        for size in reversed(outer):
            place, rest = [rest % size, *place], rest // size
        with k.repeat(lambda: (done.value < stop) & (row.value < height)):
            inputs, outputs = (
                [Row(x.at(*place, row.value), way) for x, way in zip(arrays, ways, strict=True)]
                for arrays, ways in ((piece.inputs, plan.inputs), (piece.outputs, plan.outputs))
            )
            end = minimum(column.value + stop - done.value, width)
            RowWriter(k, plan, inputs, piece.scalars, outputs, saved).write(column.value, end)
            done.value += end - column.value
            column.value = 0
            row.value += 1
