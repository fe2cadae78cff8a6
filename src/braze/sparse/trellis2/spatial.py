"""Moving features between a grid and one that is `factor` times coarser.

A coarse voxel has `factor ** 3` slots for its children, with x varying fastest.
"""

from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor, nn

from braze.errors import ArgumentError
from braze.ops import checks
from braze.sparse.basic import SparseTensor, sparse
from braze.sparse.batch import PackedBatch, packed
from braze.sparse.grid import Grid
from braze.sparse.spatial import coarsened, merge_cells
from braze.sparse.triples import integer
from braze.sparse.voxels import Voxels

__all__ = ["SparseChannel2Spatial", "SparseDownsample", "SparseSpatial2Channel", "SparseUpsample"]


def _slots(voxels: Voxels, factor: int) -> Tensor:
    """Each voxel's place among the slots of all the coarse voxels."""
    x, y, z = (voxels.coords[:, 1:] % factor).unbind(1)
    parents = voxels.derive(merge_cells, (factor,) * 3).parents
    return ((parents * factor + z) * factor + y) * factor + x


def _children(parents: Voxels, slots: Tensor, factor: int) -> Voxels:
    """The voxels in these slots."""
    coords = parents.coords[slots // factor**3].long()
    for axis in range(3):
        coords[:, 1 + axis] = coords[:, 1 + axis] * factor + slots // factor**axis % factor
    return Voxels(coords, parents.batch_size)


class _Resample(nn.Module):
    _kind: ClassVar[str]
    """A layer undoes only the one of its own kind."""

    def __init__(self, factor: int) -> None:
        super().__init__()
        self.factor = integer("factor", factor, low=1)

    def extra_repr(self) -> str:
        return f"factor={self.factor}"

    def _coarsen(self, x: SparseTensor, feats: Tensor) -> SparseTensor:
        """In training, the result's cache says which slots were full: the decoder's target."""
        result = coarsened(x, feats, (self.factor,) * 3, self._kind)
        if self.training:
            is_full = feats.new_zeros(len(feats), self.factor**3, dtype=torch.bool)
            is_full.view(-1)[x.grid.voxels.derive(_slots, self.factor)] = True
            result.register_spatial_cache("subdivision", is_full)
        return result

    def _refine(
        self, x: SparseTensor, subdivision: PackedBatch | None, read: Callable[[Tensor], Tensor]
    ) -> SparseTensor:
        """On the voxels that `x` came from, or else on those that `subdivision` chooses."""
        grid, finer = x.grid, (self.factor,) * 3
        if (origin := grid.origins.get((self._kind, finer))) is not None:
            slots = origin.grid.voxels.derive(_slots, self.factor)
            return x._resampled(read(slots), origin.grid, finer=finer)
        if subdivision is None:
            raise ArgumentError(
                f"these voxels were not made by a {self._kind} of factor {self.factor}, so "
                f"{type(self).__name__} needs a subdivision"
            )
        mask = packed("subdivision", subdivision).feats
        checks.tensor("subdivision", mask, (torch.bool,), (len(x.feats), self.factor**3))
        slots = mask.flatten().nonzero()[:, 0]
        fine = Grid.around(_children(grid.voxels, slots, self.factor))
        result = x._resampled(read(slots), fine, finer=finer)
        result._spatial_cache = {}  # What it held for this scale was about other voxels.
        return result


class SparseDownsample(_Resample):
    """Merges the voxels in each cell into their mean or their maximum."""

    _kind = "SparseDownsample"

    def __init__(self, factor: int, mode: str = "mean") -> None:
        super().__init__(factor)
        checks.choice("mode", mode, ("mean", "max"))
        self.mode = mode

    def forward(self, x: SparseTensor) -> SparseTensor:
        cells = sparse("x", x).grid.voxels.derive(merge_cells, (self.factor,) * 3)
        return self._coarsen(x, (cells.average if self.mode == "mean" else cells.maximum)(x.feats))


class SparseUpsample(_Resample):
    """Each child copies its parent. `subdivision` holds a bool for each slot of each voxel."""

    _kind = SparseDownsample._kind

    def forward(self, x: SparseTensor, subdivision: PackedBatch | None = None) -> SparseTensor:
        feats, per_voxel = sparse("x", x).feats, self.factor**3
        return self._refine(x, subdivision, lambda slots: feats.index_select(0, slots // per_voxel))


class SparseSpatial2Channel(_Resample):
    """A coarse voxel's channels are those of each of its slots in turn, zeros where it is empty."""

    _kind = "SparseSpatial2Channel"

    def __init__(self, factor: int = 2) -> None:
        super().__init__(factor)

    def forward(self, x: SparseTensor) -> SparseTensor:
        checks.tensor("feats", sparse("x", x).feats, (x.dtype,), ("voxels", "channels"))
        voxels = x.grid.voxels
        cells = voxels.derive(merge_cells, (self.factor,) * 3).voxels
        feats = x.feats.new_zeros(len(cells), self.factor**3, x.feats.shape[1])
        feats.flatten(0, 1).index_copy_(0, voxels.derive(_slots, self.factor), x.feats)
        return self._coarsen(x, feats.flatten(1))


class SparseChannel2Spatial(_Resample):
    """Each child takes the channels of its slot. `subdivision` is as for `SparseUpsample`."""

    _kind = SparseSpatial2Channel._kind

    def __init__(self, factor: int = 2) -> None:
        super().__init__(factor)

    def forward(self, x: SparseTensor, subdivision: PackedBatch | None = None) -> SparseTensor:
        checks.tensor("feats", sparse("x", x).feats, (x.dtype,), ("voxels", "channels"))
        (rows, channels), per_voxel = x.feats.shape, self.factor**3
        if channels % per_voxel:
            raise ArgumentError(f"{channels} channels do not divide among {per_voxel} children")
        feats = x.feats.reshape(rows * per_voxel, channels // per_voxel)
        return self._refine(x, subdivision, lambda slots: feats.index_select(0, slots))
