"""Sparse convolution, and the neighbour maps that say which rows it reads."""

from dataclasses import dataclass
from functools import cache
from itertools import count

import torch
import torch.nn.functional as F
from torch import Tensor

from braze import expr, settings
from braze.backends.base import PackedWeight, WeightFormat
from braze.backends.base import sparse_calls as calls
from braze.errors import ArgumentError
from braze.ops import checks, dispatch, layout
from braze.ops.matmul import pack_weight
from braze.ops.sparse import shared
from braze.runtime.arithmetic import round_up

# Sums of two such numbers cannot overflow.
_LIMIT = 2**30 - 1
_KEY_BITS = 62
_MOST_AXES = 4


def neighbour_map(
    coords: Tensor,
    sites: Tensor,
    offsets: Tensor,
    *,
    grid_size: int = calls.GRID_SIZE,
    out: Tensor | None = None,
) -> Tensor:
    """For each offset and site, the row of `coords` that lies at their sum, or -1 if none does.

    `coords` and `sites` are rows of (batch, x, y, z), and `offsets` rows of (x, y, z); there may be
    1 to 4 axes. Those of `coords` lie below `grid_size`, and of equal voxels the first counts. The
    result is int32 [offsets, sites].
    """
    checks.indices("offsets", offsets, ("taps", "axes"))
    axes = offsets.shape[1]
    checks.choice("the number of axes", axes, range(1, _MOST_AXES + 1))
    checks.indices("coords", coords, ("voxels", 1 + axes))
    checks.indices("sites", sites, ("sites", 1 + axes))
    checks.count("grid_size", grid_size, low=1)
    axis_bits = (grid_size - 1).bit_length()
    if grid_size > _LIMIT or axes * axis_bits > _KEY_BITS:
        raise ArgumentError(f"grid_size is {grid_size}, which is too large for {axes} axes")
    checks.within("coords", coords, 0, _LIMIT)
    checks.within("coords", coords[:, 1:], 0, grid_size - 1)
    checks.within("sites", sites, -_LIMIT, _LIMIT)
    checks.within("offsets", offsets, -_LIMIT, _LIMIT)
    if (last_batch := 2 ** (_KEY_BITS - axes * axis_bits) - 1) < _LIMIT:
        for name, rows in (("coords", coords), ("sites", sites)):
            checks.within(f"the batch column of {name}", rows[:, 0], -last_batch, last_batch)
    call = calls.NeighbourMap(
        layout.dense(coords), layout.dense(sites), layout.dense(offsets), axis_bits
    )
    shape = (len(offsets), len(sites))
    output = dispatch.Output("out", out, shape, torch.int32, shape)
    return shared.run(call, output, in_pytorch=settings.current().sparse_conv == "gather")


@dataclass(frozen=True)
class PackedConvWeight:
    """A convolution's weight as `pack_conv_weight` stacks it: one tap's matrix after another."""

    matrix: PackedWeight
    out_channels: int
    taps: int

    def __post_init__(self) -> None:
        checks.count("out_channels", self.out_channels, low=1)
        checks.count("taps", self.taps, low=1)
        matrix, rows = self.matrix, self.taps * round_up(self.out_channels, calls.TAP_ALIGNMENT)
        if not isinstance(matrix, PackedWeight) or matrix.gated or matrix.out_features != rows:
            raise ArgumentError(f"this matrix is not {self.taps} taps from pack_conv_weight")

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of the weight that was packed."""
        return self.out_channels, self.taps, self.matrix.in_features


def pack_conv_weight(weight: Tensor, format: str | WeightFormat) -> PackedConvWeight:
    """Copy a weight [out, taps, in] to one of `pack_weight`'s formats, for `sparse_conv`."""
    checks.floats("weight", weight, ("out_channels", "taps", "in_channels"))
    if not weight.numel():
        raise ArgumentError(f"weight has shape {list(weight.shape)}; no size may be 0")
    out_channels, taps, _ = weight.shape
    padding = -out_channels % calls.TAP_ALIGNMENT
    stacked = F.pad(weight.detach().transpose(0, 1), (0, 0, 0, padding)).flatten(0, 1)
    return PackedConvWeight(pack_weight(stacked, format), out_channels, taps)


def sparse_conv(
    x: Tensor,
    weight: Tensor | PackedConvWeight,
    neighbours: Tensor,
    bias: Tensor | None = None,
    *,
    scale: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """For each site, `activation(total * scale + bias) + residual`.

    The total is the sum over taps of `weight[:, tap] @ x[neighbours[tap, site]]`. `x` is
    [voxels, in], `weight` is [out, taps, in], and `neighbours` is [taps, sites], with -1 where a
    tap finds no voxel. `scale` and `bias` are [out], and can hold a batch norm.
    """
    if not isinstance(weight, PackedConvWeight):
        checks.floats("weight", weight, ("out_channels", "taps", "in_channels"))
    out_channels, taps, in_channels = weight.shape
    checks.floats("x", x, ("voxels", in_channels))
    checks.indices("neighbours", neighbours, (taps, "sites"))
    checks.within("neighbours", neighbours, -1, len(x) - 1)
    checks.choice("activation", activation, (None, *expr.ACTIVATIONS))
    shape = (neighbours.shape[1], out_channels)
    operands = []
    for name, vector in (("scale", scale), ("bias", bias)):
        if vector is not None:
            checks.floats(name, vector, (out_channels,))
            operands.append(layout.dense(vector).expand(shape))
    if residual is not None:
        checks.floats("residual", residual, shape)
        # A view of its own: the output may lie over this tensor as the residual, but not as `x`.
        operands.append(layout.dense(residual)[:])
    call = calls.SparseConv(
        x=layout.dense(x),
        weight=layout.dense(weight) if isinstance(weight, Tensor) else weight.matrix,
        out_channels=out_channels,
        neighbours=layout.dense(neighbours),
        epilogue=_epilogue(scale is not None, bias is not None, activation, residual is not None),
        operands=tuple(operands),
    )
    output = dispatch.Output("out", out, shape, x.dtype, shape)
    in_pytorch = settings.current().sparse_conv == "gather"
    return shared.run(call, output, operands, in_pytorch=in_pytorch)


@cache
def _epilogue(scaled: bool, biased: bool, activation: str | None, residual: bool) -> expr.Expr:
    operands = map(expr.Input, count(1))
    total: expr.Expr = expr.Input(0) * next(operands) if scaled else expr.Input(0)
    total = total + next(operands) if biased else total
    total = total if activation is None else expr.Apply(activation, (total,))
    return total + next(operands) if residual else total
