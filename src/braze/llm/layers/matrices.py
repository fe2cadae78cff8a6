"""Joining and packing matrices, whether a file holds them as floats or as its own codes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

from braze import ops
from braze.backends.base.quantized import row_parts
from braze.llm.sources.checkpoint import Matrix


def floats(matrix: Matrix) -> torch.Tensor:
    return matrix if isinstance(matrix, torch.Tensor) else matrix.dequantize()


def pack(
    matrix: Matrix, format: str | ops.WeightFormat, *, gated: bool = False
) -> ops.PackedWeight:
    """Floats take `format`. Codes keep their own."""
    if isinstance(matrix, torch.Tensor):
        return ops.pack_weight(matrix, format, gated=gated)
    return ops.pack_weight(matrix, gated=gated)


def can_join(first: Matrix, second: Matrix) -> bool:
    if isinstance(first, torch.Tensor) or isinstance(second, torch.Tensor):
        return isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor)
    return first.matches(second)


def join(matrices: Sequence[Any]) -> Matrix:
    """The rows of matrices that `can_join`, in turn."""
    if len(matrices) == 1:
        only: Matrix = matrices[0]
        return only
    if isinstance(matrices[0], torch.Tensor):
        return torch.cat(list(matrices))
    return ops.QuantizedMatrix.cat(matrices)


def join_neighbours(matrices: Sequence[Matrix]) -> list[Matrix]:
    """The same rows in as few matrices as their formats allow."""
    runs = [[matrices[0]]]
    for matrix in matrices[1:]:
        if can_join(runs[-1][0], matrix):
            runs[-1].append(matrix)
        else:
            runs.append([matrix])
    return [join(run) for run in runs]


def with_zero_row(matrix: Matrix) -> Matrix:
    if isinstance(matrix, torch.Tensor):
        return F.pad(matrix, (0, 0, 0, 1))
    parts = matrix.tensors()
    padded: dict[str, Any] = {
        name: F.pad(parts[name], (0, 0, 0, 1)) for name in row_parts(matrix.format, 0)
    }
    return replace(matrix, **padded)


def alternate(gates: Matrix, ups: Matrix, count: int) -> list[Matrix]:
    """From two stacks of `count` experts, each expert's gate and then its up."""
    height = gates.shape[0] // count
    starts = range(0, count * height, height)
    return [stack[start : start + height] for start in starts for stack in (gates, ups)]


def stack_experts(
    matrices: Sequence[Matrix], format: ops.WeightFormat, warn: Callable[[str], None]
) -> Matrix:
    """The kernel takes one format for a whole stack, so parts that differ are widened."""
    if all(can_join(matrices[0], each) for each in matrices[1:]):
        return join(matrices)
    warn(
        "the experts of a layer differ in type or activation order, so they cannot run with "
        f"their own codes; widening them to {format}"
    )
    return torch.cat([floats(each).bfloat16() for each in matrices])


def pack_experts(
    gate_up: Matrix, down: Matrix, count: int, format: ops.WeightFormat
) -> ops.Experts:
    """Each matrix is the rows of `count` experts, one expert after another."""
    if isinstance(gate_up, torch.Tensor) and isinstance(down, torch.Tensor):
        return ops.pack_experts(
            torch.unflatten(gate_up, 0, (count, -1)), torch.unflatten(down, 0, (count, -1)), format
        )
    gate_up, down = (
        ops.pack_weight(each, format).quantized() if isinstance(each, torch.Tensor) else each
        for each in (gate_up, down)
    )
    return ops.pack_experts(gate_up, down)
