"""The calls of the operators for sparse voxels. See `calls` for what a backend may rely on."""

from dataclasses import dataclass

from torch import Tensor

from braze.backends.base.calls import Call

AXIS_BITS = 10
GRID_SIZE = 1 << AXIS_BITS
"""A voxel's x, y and z lie below this."""

SMALLEST_NORM = 1e-12
"""A shorter vector is divided by this instead of by its length."""


def voxel_keys(coords: Tensor) -> Tensor:
    """One int64 for each (batch, x, y, z) of `coords` [..., 4], which sorts as they do."""
    batch, x, y, z = coords.unbind(-1)
    return (batch.long() << 3 * AXIS_BITS) + (((x << AXIS_BITS) + y << AXIS_BITS) + z)


@dataclass(frozen=True)
class NeighbourMap(Call):
    """[taps, sites]: the first row of `coords` that lies at each site plus each offset, or -1."""

    coords: Tensor
    sites: Tensor
    offsets: Tensor


@dataclass(frozen=True)
class SparseConv(Call):
    """For each site, `bias` plus the sum over taps of `weight[:, tap] @ x[neighbours[tap]]`."""

    x: Tensor
    weight: Tensor
    neighbours: Tensor
    bias: Tensor | None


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
