"""`SparseTensor`, and the functions that join, split and broadcast over its items."""

from collections.abc import Callable, Hashable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from braze.errors import ArgumentError, ArgumentTypeError
from braze.sparse.batch import (
    PackedBatch,
    bounds_of,
    concatenate,
    expands_to,
    spread,
    take_rows,
)
from braze.sparse.grid import Grid
from braze.sparse.triples import Triple, integer
from braze.sparse.voxels import Voxels

__all__ = [
    "SparseTensor",
    "sparse_batch_broadcast",
    "sparse_batch_op",
    "sparse_cat",
    "sparse_unbind",
]

Sparse = TypeVar("Sparse", bound="SparseTensor")


class SparseData(NamedTuple):
    """Features at voxels. `coords` is the user's tensor, of which `grid` has a checked copy."""

    feats: Tensor
    coords: Tensor
    grid: Grid


class SparseTensor(PackedBatch):
    """Features [N, ...] at N voxels, whose `coords` [N, 4] are (batch, x, y, z).

    Items are contiguous and ascending; their rows may be in any order.
    """

    _casts_operands = True

    def __init__(
        self,
        feats: Tensor | SparseData | None = None,
        coords: Any = None,
        shape: Any = None,
        layout: Sequence[slice] | None = None,
        *,
        data: SparseData | None = None,
        scale: Sequence[int | Fraction] = (1, 1, 1),
        spatial_cache: dict[str, dict[Hashable, Any]] | None = None,
    ) -> None:
        if isinstance(feats, SparseData):  # This form has no coords, so the rest move up.
            data, feats = feats, None
            if coords is not None:
                shape, layout = coords, shape if layout is None else layout
        batch_size = None if layout is None else len(layout)
        if shape is not None:
            batch_size = integer("shape[0]", shape[0], low=0)
        if data is None:
            grid = Grid.around(Voxels(coords, batch_size))
            data = SparseData(feats, coords.int(), grid)  # type: ignore[arg-type]
        self._hold(data)
        if batch_size is not None:
            self._shape = torch.Size((batch_size, *self.shape[1:]))
        if layout is not None and bounds_of(layout) != bounds_of(self.layout):
            raise ArgumentError(f"layout is {list(layout)}, but the coords give {self.layout}")
        self._scale = tuple(scale)
        self._spatial_cache = {} if spatial_cache is None else spatial_cache

    def _hold(self, data: SparseData) -> None:
        feats, coords, grid = data
        if not isinstance(feats, Tensor):
            raise ArgumentTypeError(f"feats must be a tensor, not {type(feats).__name__}")
        if feats.shape[:1] != coords.shape[:1]:
            raise ArgumentError(
                f"feats has shape {list(feats.shape)}, so its rows do not match the "
                f"{len(coords)} rows of coords"
            )
        if feats.device != coords.device:
            raise ArgumentError(f"feats is on {feats.device}, but coords is on {coords.device}")
        self.data = data
        self._size = torch.Size((grid.voxels.batch_size, *feats.shape[1:]))

    @property
    def feats(self) -> Tensor:
        return self.data.feats

    @feats.setter
    def feats(self, feats: Tensor) -> None:
        self._hold(self.data._replace(feats=feats))

    @property
    def coords(self) -> Tensor:
        return self.data.coords

    @coords.setter
    def coords(self, coords: Tensor) -> None:
        self._hold(self.replace(self.feats, coords).data)

    @property
    def grid(self) -> Grid:
        """The voxels as they are now: `coords` may have been edited in place."""
        grid = self.data.grid.with_coords(self.coords)
        if grid is not self.data.grid:
            self.data = self.data._replace(grid=grid)
        return grid

    @property
    def _shape(self) -> torch.Size:
        return self._size

    @_shape.setter
    def _shape(self, shape: Sequence[int]) -> None:
        """TRELLIS's datasets assign this. A larger batch size adds empty items."""
        if shape[0] != self._size[0]:
            grid = Grid(Voxels(self.coords, shape[0]), self.grid.extent)
            self.data = self.data._replace(grid=grid)
        self._size = torch.Size(shape)

    @property
    def shape(self) -> torch.Size:
        return self._shape

    @property
    def layout(self) -> list[slice]:
        return list(self.grid.voxels.layout)

    @property
    def row_starts(self) -> Tensor:
        return self.grid.voxels.starts

    @property
    def row_items(self) -> Tensor:
        return self.grid.voxels.items

    def __repr__(self) -> str:
        size = f"shape={list(self.shape)}, voxels={len(self.feats)}"
        return f"SparseTensor({size}, dtype={self.dtype}, device='{self.device}')"

    def replace(self, feats: Tensor, coords: Tensor | None = None) -> Self:
        """Other features, and perhaps other voxels, with the same batch size, scale and cache."""
        if coords is None:
            data = self.data._replace(feats=feats)
        elif isinstance(coords, Tensor):
            grid = self.data.grid.with_coords(coords)
            data = SparseData(feats, coords.int(), grid)
        else:
            raise ArgumentTypeError(f"coords must be a tensor, not {type(coords).__name__}")
        return type(self)(data, scale=self._scale, spatial_cache=self._spatial_cache)

    def _resampled(
        self, feats: Tensor, grid: Grid, *, finer: Triple = (1, 1, 1), coarser: Triple = (1, 1, 1)
    ) -> Self:
        """A layer's result on another grid, whose cells are so many times finer or coarser."""
        ratios = map(Fraction, finer, coarser)
        exact = [Fraction(old) * ratio for old, ratio in zip(self._scale, ratios, strict=True)]
        scale = [int(each) if each.denominator == 1 else each for each in exact]
        data = SparseData(feats, grid.voxels.coords.clone(), grid)
        return type(self)(data, scale=scale, spatial_cache=self._spatial_cache)

    def _moved(self, feats: Tensor) -> Self:
        if feats.device == self.device:
            return self.replace(feats)
        data = SparseData(feats, self.coords.to(feats.device), self.grid.to(feats.device))
        return type(self)(data, scale=self._scale, spatial_cache=self._spatial_cache)

    def dense(self) -> Tensor:
        """[B, C, X, Y, Z], with zeros where there is no voxel."""
        voxels, extent = self.grid.voxels, self.grid.extent
        out = self.feats.new_zeros(voxels.batch_size, *self.feats.shape[1:], *extent)
        out.movedim((-3, -2, -1), (1, 2, 3))[voxels.coords.unbind(1)] = self.feats
        return out

    @classmethod
    def full(
        cls,
        aabb: Sequence[int],
        dim: Sequence[int],
        value: float,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str | None = None,
    ) -> Self:
        """`dim` = (B, C) of `value`, on every voxel from `aabb[:3]` to `aabb[3:]` inclusive."""
        if len(aabb) != 6 or len(dim) != 2:
            raise ArgumentError(f"aabb needs 6 numbers and dim 2, not {len(aabb)} and {len(dim)}")
        bounds = ((0, dim[0] - 1), *zip(aabb[:3], aabb[3:], strict=True))
        if any(high + 1 < low for low, high in bounds):
            raise ArgumentError(f"aabb {list(aabb)} and dim {list(dim)} give a negative size")
        axes = [torch.arange(low, high + 1, device=device) for low, high in bounds]
        coords = torch.cartesian_prod(*axes)
        feats = torch.full((len(coords), dim[1]), value, dtype=dtype, device=device)
        return cls(feats, coords, dim)

    def register_spatial_cache(self, key: Hashable, value: Any) -> None:
        """Keep `value` for this tensor and those derived from it, at this scale."""
        self._spatial_cache.setdefault(str(self._scale), {})[key] = value

    def get_spatial_cache(self, key: Hashable = None) -> Any:
        """What was kept at this scale under `key`, or None. With no key, all of it."""
        compartment = self._spatial_cache.get(str(self._scale), {})
        return compartment if key is None else compartment.get(key)

    def _select(self, spans: Sequence[slice]) -> Self:
        coords, first = take_rows(self.coords, spans), 0
        for number, rows in enumerate(spans):
            stop = first + rows.stop - rows.start
            coords[first:stop, 0] = number
            first = stop
        return type(self)(take_rows(self.feats, spans), coords, (len(spans),))


def sparse(name: str, x: object) -> SparseTensor:
    """`x`, where a plain tensor will not do."""
    if not isinstance(x, SparseTensor):
        raise ArgumentTypeError(f"{name} must be a SparseTensor, not {type(x).__name__}")
    return x


def sparse_batch_broadcast(input: SparseTensor, other: Tensor) -> Tensor:
    """A tensor like `input.feats`, in which the rows of item `b` hold `other[b]`."""
    row = other.shape[1:]
    while row[:1] == (1,):
        row = row[1:]
    items = sparse("input", input).shape
    if other.shape[:1] != items[:1] or not expands_to(row, items[1:]):
        raise ArgumentError(
            f"other has shape {list(other.shape)}, which does not match the items, {list(items)}"
        )
    per_item = other.reshape(len(other), *(1,) * (input.dim() - 1 - len(row)), *row)
    rows = spread(input, per_item).expand_as(input.feats)
    return rows.clone(memory_format=torch.contiguous_format)


def sparse_batch_op(
    input: SparseTensor, other: Tensor, op: Callable[[Tensor, Tensor], Tensor] = torch.add
) -> SparseTensor:
    """`op` of each row and its item's entry of `other`."""
    rows = sparse_batch_broadcast(input, other)
    return input.replace(op(input.feats, rows))


def sparse_cat(inputs: Sequence[Sparse], dim: int = 0) -> Sparse:
    """Append items (`dim` 0), or join features on the first input's voxels."""

    def append(feats: Tensor) -> Sparse:
        coords, batch_size = [], 0
        for each in inputs:
            own = sparse("each input", each).coords
            coords.append(own + own.new_tensor((batch_size, 0, 0, 0)))
            batch_size += each.shape[0]
        return type(inputs[0])(feats, torch.cat(coords), (batch_size,))

    return concatenate(inputs, dim, append)


def sparse_unbind(input: SparseTensor, dim: int) -> list[SparseTensor]:
    """The items (`dim` 0), or the slices of the features along `dim`."""
    return sparse("input", input).unbind(dim)
