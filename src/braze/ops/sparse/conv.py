"""Sparse convolution, and the neighbour maps that say which rows it reads."""

import torch
from torch import Tensor

from braze import settings
from braze.backends.base import sparse_calls as calls
from braze.ops import checks, dispatch, layout
from braze.ops.sparse import shared

# Sums of two such numbers, and keys made from them, cannot overflow.
_LIMIT = 2**30 - 1


def neighbour_map(
    coords: Tensor, sites: Tensor, offsets: Tensor, *, out: Tensor | None = None
) -> Tensor:
    """For each offset and site, the row of `coords` that lies at their sum, or -1 if none does.

    `coords` and `sites` are rows of (batch, x, y, z), and `offsets` rows of (x, y, z). The x, y
    and z of `coords` lie in 0..1023, and of equal voxels the first counts. The result is int32
    [offsets, sites].
    """
    checks.indices("coords", coords, ("voxels", 4))
    checks.indices("sites", sites, ("sites", 4))
    checks.indices("offsets", offsets, ("taps", 3))
    checks.within("coords", coords, 0, _LIMIT)
    checks.within("coords", coords[:, 1:], 0, calls.GRID_SIZE - 1)
    checks.within("sites", sites, -_LIMIT, _LIMIT)
    checks.within("offsets", offsets, -_LIMIT, _LIMIT)
    call = calls.NeighbourMap(*map(layout.dense, (coords, sites, offsets)))
    shape = (len(offsets), len(sites))
    output = dispatch.Output("out", out, shape, torch.int32, shape)
    return shared.run(call, output, in_pytorch=settings.current().sparse_conv == "gather")


def sparse_conv(
    x: Tensor,
    weight: Tensor,
    neighbours: Tensor,
    bias: Tensor | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """For each site, `bias` plus the sum over taps of `weight[:, tap] @ x[neighbours[tap, site]]`.

    `x` is [voxels, in], `weight` is [out, taps, in], and `neighbours` is [taps, sites], with -1
    where a tap finds no voxel.
    """
    checks.floats("weight", weight, ("out_channels", "taps", "in_channels"))
    out_channels, taps, in_channels = weight.shape
    checks.floats("x", x, ("voxels", in_channels))
    checks.indices("neighbours", neighbours, (taps, "sites"))
    checks.within("neighbours", neighbours, -1, len(x) - 1)
    if bias is not None:
        checks.floats("bias", bias, (out_channels,))
    call = calls.SparseConv(
        layout.dense(x), layout.dense(weight), layout.dense(neighbours), layout.optional(bias)
    )
    shape = (neighbours.shape[1], out_channels)
    output = dispatch.Output("out", out, shape, x.dtype, shape)
    return shared.run(call, output, in_pytorch=settings.current().sparse_conv == "gather")
