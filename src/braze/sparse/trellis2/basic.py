"""`VarLenTensor`, and the `SparseTensor` that TRELLIS.2 derives from it."""

import copy
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Self, TypeAlias

import torch
from torch import Tensor

from braze.errors import ArgumentError, ArgumentTypeError
from braze.ops import checks
from braze.sparse import basic
from braze.sparse.basic import sparse_cat, sparse_unbind
from braze.sparse.batch import (
    Batch,
    PackedBatch,
    append_rows,
    bounds_of,
    concatenate,
    packed,
    take_rows,
)
from braze.sparse.grid import Grid
from braze.sparse.triples import integer

__all__ = [
    "SparseTensor",
    "VarLenTensor",
    "sparse_cat",
    "sparse_unbind",
    "varlen_cat",
    "varlen_unbind",
]

_Dims: TypeAlias = int | Sequence[int] | None


class VarLenTensor(PackedBatch):
    """Sequences of any length, as features [N, ...] and a `layout` of consecutive row slices."""

    _casts_operands = False

    def __init__(self, feats: Tensor, layout: Sequence[slice] | None = None) -> None:
        rows = _count_rows(feats)
        bounds = [(0, rows)] if layout is None else bounds_of(layout)
        self._starts = [0, *(integer("each end in layout", stop) for _, stop in bounds)]
        if bounds != list(pairwise(self._starts)) or self._starts != sorted(self._starts):
            raise ArgumentError(f"layout is {layout}; its slices must follow one another from 0")
        self.feats = feats

    @property
    def feats(self) -> Tensor:
        return self._feats

    @feats.setter
    def feats(self, feats: Tensor) -> None:
        if _count_rows(feats) != self._starts[-1]:
            raise ArgumentError(
                f"feats has shape {list(feats.shape)}, so its rows do not match the "
                f"{self._starts[-1]} rows of layout"
            )
        self._feats = feats

    @property
    def shape(self) -> torch.Size:
        return torch.Size((len(self._starts) - 1, *self.feats.shape[1:]))

    @property
    def layout(self) -> list[slice]:
        return [slice(*bounds) for bounds in pairwise(self._starts)]

    @property
    def row_starts(self) -> Tensor:
        return torch.tensor(self._starts, device=self.device)

    @property
    def row_items(self) -> Tensor:
        return torch.repeat_interleave(self.seqlen, output_size=len(self.feats))

    def replace(self, feats: Tensor) -> Self:
        result = copy.copy(self)
        result.feats = feats
        return result

    def _select(self, spans: Sequence[slice]) -> Self:
        layout = self.layout_from_seqlen(_lengths(spans))
        return type(self)(take_rows(self.feats, spans), layout)

    def _chosen_items(self, index: object) -> Sequence[int]:
        if isinstance(index, list):
            index = torch.tensor([integer("each index", each) for each in index], dtype=torch.int64)
        return super()._chosen_items(index)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        size = f"shape={list(self.shape)}, rows={len(self.feats)}"
        return f"VarLenTensor({size}, dtype={self.dtype}, device='{self.device}')"

    @property
    def ndim(self) -> int:
        return self.dim()

    @property
    def seqlen(self) -> Tensor:
        """[B]: each item's number of rows."""
        return self.row_starts.diff()

    @property
    def cum_seqlen(self) -> Tensor:
        """[B + 1]: where each item's rows start, and where the last one's end."""
        return self.row_starts.clone()

    @property
    def batch_boardcast_map(self) -> Tensor:
        """[N]: the item of each row. The spelling is TRELLIS.2's."""
        return self.row_items.clone()

    @staticmethod
    def layout_from_seqlen(seqlen: Iterable[int]) -> list[slice]:
        starts = accumulate((integer("each length", each, low=0) for each in seqlen), initial=0)
        return [slice(*bounds) for bounds in pairwise(starts)]

    @staticmethod
    def from_tensor_list(tensor_list: Sequence[Tensor]) -> "VarLenTensor":
        layout = VarLenTensor.layout_from_seqlen(map(_count_rows, tensor_list))
        return VarLenTensor(append_rows(tensor_list), layout)

    def to_tensor_list(self) -> list[Tensor]:
        return [self.feats[rows] for rows in self.layout]

    def to_dense(self, max_length: int | None = None) -> tuple[Tensor, Tensor]:
        """[B, L, ...], cut or padded with zeros, and a mask [B, L] of the rows that are real."""
        length = integer("max_length", max_length or max(_lengths(self.layout), default=0), low=0)
        places = torch.arange(length, device=self.device)
        mask = places < self.seqlen[:, None]
        dense = self.feats.new_zeros(*mask.shape, *self.feats.shape[1:])
        dense[mask] = self.feats[(self.row_starts[:-1, None] + places)[mask]]
        return dense, mask

    def reduce(self, op: str, dim: _Dims = None, keepdim: bool = False) -> Tensor:
        """Reduce each item's rows, and the dimensions `dim`. With 0 among those, all the items."""
        checks.choice("op", op, ("mean", "sum", "prod"))
        reduction, dims, result = getattr(torch, op), self._dims(dim), self.feats
        for axis in reversed(dims):
            result = reduction(result, axis, keepdim=keepdim)
        if 0 in dims or not len(self):
            return result
        return torch.stack([reduction(result[rows], 0) for rows in self.layout])

    def _dims(self, dim: _Dims) -> list[int]:
        dims = range(self.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
        for each in dims:
            checks.choice("dim", each, range(-self.ndim, self.ndim))
        return sorted({each % self.ndim for each in dims})

    def mean(self, dim: _Dims = None, keepdim: bool = False) -> Tensor:
        return self.reduce("mean", dim, keepdim)

    def sum(self, dim: _Dims = None, keepdim: bool = False) -> Tensor:
        return self.reduce("sum", dim, keepdim)

    def prod(self, dim: _Dims = None, keepdim: bool = False) -> Tensor:
        return self.reduce("prod", dim, keepdim)

    def std(self, dim: _Dims = None, keepdim: bool = False) -> Tensor:
        """With no Bessel's correction. As in TRELLIS.2, dimensions are always kept."""
        deviations = (self - self.mean(dim, keepdim=True)).feats
        return self.replace(deviations.square()).mean(dim, keepdim=True).sqrt()


class SparseTensor(basic.SparseTensor, VarLenTensor):
    """A `VarLenTensor` whose rows lie at voxels, with `coords` [N, 4] of (batch, x, y, z)."""

    _casts_operands = False

    @property
    def spatial_shape(self) -> torch.Size:
        return torch.Size(self.grid.extent)

    @staticmethod
    def from_tensor_list(  # type: ignore[override]
        feats_list: Sequence[Tensor], coords_list: Sequence[Tensor]
    ) -> "SparseTensor":
        """Each item's `coords` are [n, 4], and their first column is ignored."""
        feats, coords = map(VarLenTensor.from_tensor_list, (feats_list, coords_list))
        checks.choice("the shape of a row of coords", list(coords.shape[1:]), ([4],))
        if feats.layout != coords.layout:
            raise ArgumentError(
                f"the items' rows do not match: feats has {_lengths(feats.layout)}, and coords "
                f"{_lengths(coords.layout)}"
            )
        numbered = torch.column_stack((coords.row_items, coords.feats[:, 1:]))
        return SparseTensor(feats.feats, numbered, feats.shape)

    def to_tensor_list(self) -> tuple[list[Tensor], list[Tensor]]:  # type: ignore[override]
        """Each item's features, and each item's coords."""
        return super().to_tensor_list(), [self.coords[rows] for rows in self.layout]

    def to_dense(self) -> Tensor:  # type: ignore[override]
        """[B, C, X, Y, Z], with zeros where there is no voxel."""
        return self.dense()

    def clear_spatial_cache(self) -> None:
        """Forget the finer voxels that these came from, so that a decoder predicts its own."""
        self.data = self.data._replace(grid=Grid.around(self.grid.voxels))
        self._spatial_cache = {}


def varlen_cat(inputs: Sequence[VarLenTensor], dim: int = 0) -> VarLenTensor:
    """Append items (`dim` 0), or join features on the first input's rows."""

    def append(feats: Tensor) -> VarLenTensor:
        lengths = _lengths(rows for each in inputs for rows in each.layout)
        return VarLenTensor(feats, VarLenTensor.layout_from_seqlen(lengths))

    return concatenate(inputs, dim, append)


def varlen_unbind(input: Batch, dim: int) -> list[Batch]:
    """The items (`dim` 0), or the slices of the features along `dim`."""
    return packed("input", input).unbind(dim)


def _lengths(spans: Iterable[slice]) -> list[int]:
    return [rows.stop - rows.start for rows in spans]


def _count_rows(feats: object) -> int:
    if not isinstance(feats, Tensor):
        raise ArgumentTypeError(f"feats must be a tensor, not {type(feats).__name__}")
    if not feats.ndim:
        raise ArgumentError("feats must have at least one dimension")
    return len(feats)
