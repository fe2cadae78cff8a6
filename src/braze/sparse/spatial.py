"""Moving features between coarser and finer grids."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from braze.backends.base.sparse_calls import GRID_SIZE, voxel_keys
from braze.errors import ArgumentError
from braze.sparse.basic import SparseTensor, sparse
from braze.sparse.grid import Grid, Origin
from braze.sparse.triples import Sizes, Triple, triple
from braze.sparse.voxels import Voxels, coords_of

__all__ = ["SparseDownsample", "SparseSubdivide", "SparseUpsample"]


class Cells(NamedTuple):
    """Coarse voxels, the one that each fine voxel falls in, and how many fall in each."""

    voxels: Voxels
    parents: Tensor
    counts: Tensor

    def average(self, feats: Tensor, extra_rows: int = 0) -> Tensor:
        """Each cell's mean of the fine voxels' `feats`, and of so many more rows of zeros."""
        wide = feats.to(torch.promote_types(feats.dtype, torch.float32))
        sums = wide.new_zeros(len(self.voxels), *feats.shape[1:]).index_add_(0, self.parents, wide)
        counts = (self.counts + extra_rows).view(-1, *(1,) * (feats.ndim - 1))
        return (sums / counts).to(feats.dtype)

    def maximum(self, feats: Tensor) -> Tensor:
        """Each cell's largest of the fine voxels' `feats`."""
        parents = self.parents.view(-1, *(1,) * (feats.ndim - 1)).expand_as(feats)
        result = feats.new_zeros(len(self.voxels), *feats.shape[1:])
        return result.scatter_reduce(0, parents, feats, "amax", include_self=False)


def merge_cells(voxels: Voxels, factor: Triple) -> Cells:
    keys = voxel_keys(voxels.coords // voxels.coords.new_tensor((1, *factor)))
    cells, parents, counts = torch.unique(keys, return_inverse=True, return_counts=True)
    return Cells(Voxels(coords_of(cells), voxels.batch_size), parents, counts)


def coarsened(x: SparseTensor, feats: Tensor, factor: Triple, kind: str) -> SparseTensor:
    """`feats` on the cells of `x`, whose origin `(kind, factor)` leads back to its voxels."""
    grid = x.grid
    cells = grid.voxels.derive(merge_cells, factor).voxels
    coarse = Grid(cells, cells.extent, {(kind, factor): Origin(grid, (factor,))})
    return x._resampled(feats, coarse, coarser=factor)


def _split(voxels: Voxels) -> Voxels:
    if 2 * max(voxels.extent) > GRID_SIZE:
        raise ArgumentError(
            f"subdividing an extent of {voxels.extent} puts coords out of the range "
            f"0..{GRID_SIZE - 1}"
        )
    coords = voxels.coords
    corners = coords.new_tensor([(0, n >> 2, n >> 1 & 1, n & 1) for n in range(8)])
    children = (coords * coords.new_tensor((1, 2, 2, 2)))[:, None] + corners
    return Voxels(children.flatten(0, 1), voxels.batch_size)


class _Resample(nn.Module):
    def __init__(self, factor: Sizes) -> None:
        super().__init__()
        sizes = triple("factor", factor, low=1)
        self.factor = factor if isinstance(factor, int) else sizes

    def extra_repr(self) -> str:
        return f"factor={self.factor}"


class SparseDownsample(_Resample):
    """Merges each cell of `factor` voxels into one: their sum over their count plus 1.

    That is not their mean, but it is what TRELLIS's checkpoints were trained with.
    """

    def forward(self, input: SparseTensor) -> SparseTensor:
        grid, factor = sparse("input", input).grid, triple("factor", self.factor, low=1)
        feats = grid.voxels.derive(merge_cells, factor).average(input.feats, extra_rows=1)
        return coarsened(input, feats, factor, "downsample")


class SparseUpsample(_Resample):
    """Undoes a `SparseDownsample` of this factor: each earlier voxel copies its cell."""

    def forward(self, input: SparseTensor) -> SparseTensor:
        factor = triple("factor", self.factor, low=1)
        origin = sparse("input", input).grid.origins.get(("downsample", factor))
        if origin is None:
            raise ArgumentError(
                f"these voxels were not made by a SparseDownsample of factor {self.factor}, so "
                "there is nothing to upsample to"
            )
        voxels = origin.grid.voxels
        feats = input.feats.index_select(0, voxels.derive(merge_cells, factor).parents)
        return input._resampled(feats, replace(origin.grid, extent=voxels.extent), finer=factor)


class SparseSubdivide(nn.Module):
    """Splits each voxel into eight that copy its features, with z varying fastest."""

    def forward(self, input: SparseTensor) -> SparseTensor:
        fine = Grid.around(sparse("input", input).grid.voxels.derive(_split))
        return input._resampled(input.feats.repeat_interleave(8, 0), fine, finer=(2, 2, 2))
