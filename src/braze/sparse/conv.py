"""Submanifold, regular and inverse convolution, with spconv's keys and weight layout."""

import math
from collections.abc import Hashable

import torch
from torch import Tensor, nn

from braze import ops
from braze.errors import ArgumentError
from braze.ops import checks
from braze.ops.sparse import PackedConvWeight, sparse_conv
from braze.sparse import maps
from braze.sparse.basic import SparseTensor, sparse
from braze.sparse.conv_weights import WeightPacking
from braze.sparse.grid import Grid, Origin
from braze.sparse.switches import check_variables
from braze.sparse.triples import Sizes, Triple, integer, triple

__all__ = ["SparseConv3d", "SparseInverseConv3d"]

_ONES = (1, 1, 1)


class _Filter(nn.Module):
    """`weight` [out, kx, ky, kz, in] and `bias`. Checkpoints keep them in a child named `conv`."""

    packing = WeightPacking()

    def __init__(self, in_channels: int, out_channels: int, kernel_size: Sizes, bias: bool) -> None:
        super().__init__()
        check_variables()
        self.in_channels = integer("in_channels", in_channels, low=1)
        self.out_channels = integer("out_channels", out_channels, low=1)
        self.kernel_size = triple("kernel_size", kernel_size, low=1)
        self.weight = nn.Parameter(torch.empty(out_channels, *self.kernel_size, in_channels))
        self.bias = nn.Parameter(torch.empty(out_channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = (self.in_channels * math.prod(self.kernel_size)) ** -0.5
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)

    def extra_repr(self) -> str:
        channels = f"{self.in_channels}, {self.out_channels}"
        return f"{channels}, kernel_size={self.kernel_size}, bias={self.bias is not None}"

    def forward(self, feats: Tensor, neighbours: Tensor | None, stride: Triple) -> Tensor:
        """With no `neighbours`, each voxel reads itself."""
        checks.floats("feats", feats, ("voxels", self.in_channels))
        weight: Tensor | PackedConvWeight
        if self.kernel_size == stride == _ONES:
            # spconv reads this weight's memory as [in, out], and checkpoints were trained so.
            matrix = self.weight.reshape(self.in_channels, self.out_channels).T
            if neighbours is None:
                return ops.linear(feats, matrix, self.bias)
            weight = matrix[:, None]
        else:
            weight = self.packing.current(self.weight, feats)
        assert neighbours is not None
        return sparse_conv(feats, weight, neighbours, self.bias)


class SparseConv3d(nn.Module):
    """A convolution of sparse voxels.

    With stride 1 and no `padding` it is submanifold: the output voxels are the input's. Otherwise
    it has an output wherever a tap meets a voxel, and `indice_key` lets an inverse undo it.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        dilation: Sizes = 1,
        padding: Sizes | None = None,
        bias: bool = True,
        indice_key: Hashable = None,
    ) -> None:
        super().__init__()
        self.conv = _Filter(in_channels, out_channels, kernel_size, bias)
        self.stride = triple("stride", stride, low=1)
        self.dilation = triple("dilation", dilation, low=1)
        self.padding = None if padding is None else triple("padding", padding, low=0)
        self.indice_key = indice_key
        if self._is_submanifold and not all(size % 2 for size in self.conv.kernel_size):
            raise ArgumentError(
                f"kernel_size is {kernel_size}, but a submanifold convolution needs odd sizes; "
                "give a padding or a stride for a regular one"
            )

    @property
    def _is_submanifold(self) -> bool:
        return self.padding is None and self.stride == _ONES

    def extra_repr(self) -> str:
        return f"stride={self.stride}, dilation={self.dilation}, padding={self.padding}"

    def forward(self, x: SparseTensor) -> SparseTensor:
        grid, size = sparse("x", x).grid, self.conv.kernel_size
        if not self._is_submanifold:
            return self._regular(x, grid)
        neighbours = None
        if size != _ONES:
            neighbours = grid.voxels.derive(maps.submanifold_map, size, self.dilation)
        return x.replace(self.conv(x.feats, neighbours, self.stride))

    def _regular(self, x: SparseTensor, grid: Grid) -> SparseTensor:
        sizes = self.conv.kernel_size, self.stride, self.dilation, self.padding or (0, 0, 0)
        sites, neighbours = grid.voxels.derive(maps.regular_map, grid.extent, *sizes)
        origins = dict(grid.origins) if grid.voxels.matches(sites.coords) else {}
        if self.indice_key is not None:
            origins["conv", self.indice_key] = Origin(grid, sizes)
        result = Grid(sites, maps.regular_extent(grid.extent, *sizes), origins)
        feats = self.conv(x.feats, neighbours, self.stride)
        return x._resampled(feats, result, coarser=self.stride)


class SparseInverseConv3d(nn.Module):
    """Returns to the voxels from before the regular convolution that has the same `indice_key`.

    It follows that convolution's links backwards, so its stride and dilation are the ones used.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        dilation: Sizes = 1,
        bias: bool = True,
        indice_key: Hashable = None,
    ) -> None:
        super().__init__()
        self.conv = _Filter(in_channels, out_channels, kernel_size, bias)
        self.stride = triple("stride", stride, low=1)
        self.dilation = triple("dilation", dilation, low=1)
        self.indice_key = indice_key

    def forward(self, x: SparseTensor) -> SparseTensor:
        origin = sparse("x", x).grid.origins.get(("conv", self.indice_key))
        if origin is None:
            raise ArgumentError(
                f"these voxels were not made by a regular convolution with "
                f"indice_key={self.indice_key!r}, so there is nothing to invert"
            )
        grid, (size, stride, *_) = origin
        if size != self.conv.kernel_size:
            raise ArgumentError(
                f"kernel_size is {self.conv.kernel_size}, but the convolution with "
                f"indice_key={self.indice_key!r} had {size}"
            )
        neighbours = grid.voxels.derive(maps.inverse_map, grid.extent, *origin.sizes)
        return x._resampled(self.conv(x.feats, neighbours, stride), grid, finer=stride)
