"""Joining and packing matrices, whether a file holds them as floats or as its own codes."""

from collections.abc import Sequence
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
