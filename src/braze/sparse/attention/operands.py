"""Treating sparse and dense operands alike. A dense one is [B, L, ...]."""

from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from braze.ops import checks
from braze.sparse.batch import PackedBatch

Operand: TypeAlias = PackedBatch | Tensor


class Windows(NamedTuple):
    """The rows in each window, as `indexed_attention` takes them."""

    query_rows: Tensor
    key_rows: Tensor
    query_starts: Tensor
    key_starts: Tensor


def rows_of(name: str, x: Operand, row: checks.Shape) -> Tensor:
    """The rows of all items, one after another. Each must have the shape `row`."""
    if isinstance(x, PackedBatch):
        checks.floats(name, x.feats, ("voxels", *row))
        return x.feats
    checks.floats(name, x, ("batch", "length", *row))
    return x.flatten(0, 1)


def starts_of(x: Operand) -> Tensor:
    """Where each item's rows start, and where the last one's end."""
    if isinstance(x, PackedBatch):
        return x.row_starts
    return torch.arange(len(x) + 1, device=x.device) * x.shape[1]


def like(x: Operand, rows: Tensor) -> Operand:
    """`rows`, arranged in items as those of `x` are."""
    return (
        x.replace(rows) if isinstance(x, PackedBatch) else rows.view(x.shape[:2] + rows.shape[1:])
    )
