"""The calls of the operators for sparse voxels. See `calls` for what a backend may rely on."""

from dataclasses import dataclass

import torch
from torch import Tensor

from braze.backends.base.calls import Call
from braze.backends.base.weights import PackedWeight
from braze.expr import Expr

AXIS_BITS = 12
GRID_SIZE = 1 << AXIS_BITS
"""A voxel's x, y and z lie below this, unless a call says otherwise."""

TAP_ALIGNMENT = 64
"""In a packed weight, each tap's rows are padded to a multiple of this: whole panels."""

SMALLEST_NORM = 1e-12
"""A shorter vector is divided by this instead of by its length."""


def voxel_keys(coords: Tensor, axis_bits: int = AXIS_BITS) -> Tensor:
    """One int64 for each (batch, *axes) of `coords` [..., 1 + axes], which sorts as they do."""
    keys, *axes = coords.unbind(-1)
    keys = keys.long()
    for axis in axes:
        keys = torch.add(axis, keys, alpha=1 << axis_bits)
    return keys


@dataclass(frozen=True)
class NeighbourMap(Call):
    """[taps, sites]: the first row of `coords` that lies at each site plus each offset, or -1.

    Each axis of `coords` fits `axis_bits`, and the keys of `coords` and `sites` fit int64.
    """

    coords: Tensor
    sites: Tensor
    offsets: Tensor
    axis_bits: int


@dataclass(frozen=True)
class SparseConv(Call):
    """For each site, `epilogue` of the sum over taps of `weight[:, tap] @ x[neighbours[tap]]`.

    `weight` is [out, taps, in], or is packed as [taps * out, in] with `out` padded to
    `TAP_ALIGNMENT`. The epilogue's inputs are the sum and then `operands`, which are shaped like
    the output. The output may be an operand.
    """

    x: Tensor
    weight: Tensor | PackedWeight
    out_channels: int
    neighbours: Tensor
    epilogue: Expr
    operands: tuple[Tensor, ...]


@dataclass(frozen=True)
class IndexedAttention(Call):
    """Attention within windows that list their rows. `query_rows` names each query once."""

    query: Tensor
    key: Tensor
    value: Tensor
    query_rows: Tensor
    key_rows: Tensor
    query_starts: Tensor
    key_starts: Tensor


@dataclass(frozen=True)
class GroupNorm(Call):
    """`x` [rows, width], normalised over each group of channels in each span of `starts`."""

    x: Tensor
    starts: Tensor
    gain: Tensor | None
    bias: Tensor | None
    groups: int
    eps: float


@dataclass(frozen=True)
class HeadNorm(Call):
    """Each head of `x` [rows, heads, size] at a length of sqrt(size), times `gain`."""

    x: Tensor
    gain: Tensor


@dataclass(frozen=True)
class Activate(Call):
    """One of `expr.ACTIVATIONS`, on each element of `x` [rows, width]."""

    x: Tensor
    activation: str
