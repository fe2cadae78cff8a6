"""`SparseTensor`, and the functions that join, split and broadcast over its items."""

import builtins
from collections.abc import Callable, Hashable, Iterator, Sequence
from fractions import Fraction
from numbers import Number
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from braze.errors import ArgumentError, ArgumentTypeError, BrazeError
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

_Operand: TypeAlias = "SparseTensor | Tensor | float"
_SIGNED = (torch.int8, torch.int16, torch.int32, torch.int64)  # PyTorch reads uint8 as a mask.


class ItemIndexError(BrazeError, IndexError):
    """An index is beyond the batch."""


class SparseData(NamedTuple):
    """Features at voxels. `coords` is the user's tensor, of which `grid` has a checked copy."""

    feats: Tensor
    coords: Tensor
    grid: Grid


class SparseTensor:
    """Features [N, ...] at N voxels, whose `coords` [N, 4] are (batch, x, y, z).

    x, y and z lie in 0..1023. Items are contiguous and ascending; their rows may be in any order.
    """

    # NumPy's scalars must defer to our reflected operators.
    __array_ufunc__ = None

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
        if layout is not None and _bounds(layout) != _bounds(self.layout):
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
        """[B, ...], with no axis for the voxels."""
        return self._shape

    @property
    def layout(self) -> list[slice]:
        """Each item's rows."""
        return list(self.grid.voxels.layout)

    @property
    def dtype(self) -> torch.dtype:
        return self.feats.dtype

    @property
    def device(self) -> torch.device:
        return self.feats.device

    def dim(self) -> int:
        return len(self.shape)

    def __repr__(self) -> str:
        size = f"shape={list(self.shape)}, voxels={len(self.feats)}"
        return f"SparseTensor({size}, dtype={self.dtype}, device='{self.device}')"

    def replace(self, feats: Tensor, coords: Tensor | None = None) -> "SparseTensor":
        """Other features, and perhaps other voxels, with the same batch size, scale and cache."""
        if coords is None:
            data = self.data._replace(feats=feats)
        elif isinstance(coords, Tensor):
            grid = self.data.grid.with_coords(coords)
            data = SparseData(feats, coords.int(), grid)
        else:
            raise ArgumentTypeError(f"coords must be a tensor, not {type(coords).__name__}")
        return SparseTensor(data, scale=self._scale, spatial_cache=self._spatial_cache)

    def _resampled(
        self, feats: Tensor, grid: Grid, *, finer: Triple = (1, 1, 1), coarser: Triple = (1, 1, 1)
    ) -> "SparseTensor":
        """A layer's result on another grid, whose cells are so many times finer or coarser."""
        ratios = map(Fraction, finer, coarser)
        exact = [Fraction(old) * ratio for old, ratio in zip(self._scale, ratios, strict=True)]
        scale = [int(each) if each.denominator == 1 else each for each in exact]
        data = SparseData(feats, grid.voxels.coords.clone(), grid)
        return SparseTensor(data, scale=scale, spatial_cache=self._spatial_cache)

    def to(self, *args: Any, **kwargs: Any) -> "SparseTensor":
        """As `Tensor.to`. The coords follow the device only."""
        if "device" in kwargs and len(args) == 1 and isinstance(args[0], torch.dtype):
            args = kwargs.pop("device"), args[0]  # TRELLIS takes this order; PyTorch does not.
        feats = self.feats.to(*args, **kwargs)
        if feats.device == self.device:
            return self.replace(feats)
        data = SparseData(feats, self.coords.to(feats.device), self.grid.to(feats.device))
        return SparseTensor(data, scale=self._scale, spatial_cache=self._spatial_cache)

    def type(self, dtype: torch.dtype) -> "SparseTensor":
        return self.replace(self.feats.type(dtype))

    def half(self) -> "SparseTensor":
        return self.to(torch.float16)

    def float(self) -> "SparseTensor":
        return self.to(torch.float32)

    def cpu(self) -> "SparseTensor":
        return self.to("cpu")

    def cuda(self) -> "SparseTensor":
        return self.to(self.device if self.feats.is_cuda else "cuda")

    def detach(self) -> "SparseTensor":
        return self.replace(self.feats.detach())

    def reshape(self, *shape: int) -> "SparseTensor":
        """Reshape each row."""
        # With no rows, the features alone could not tell what a -1 stands for.
        row = torch.empty(self.feats.shape[1:], device="meta").reshape(*shape or [()])
        return self.replace(self.feats.reshape(len(self.feats), *row.shape))

    def unbind(self, dim: int) -> list["SparseTensor"]:
        return sparse_unbind(self, dim)

    def dense(self) -> Tensor:
        """[B, C, X, Y, Z], with zeros where there is no voxel."""
        voxels, extent = self.grid.voxels, self.grid.extent
        out = self.feats.new_zeros(voxels.batch_size, *self.feats.shape[1:], *extent)
        out.movedim((-3, -2, -1), (1, 2, 3))[voxels.coords.unbind(1)] = self.feats
        return out

    @staticmethod
    def full(
        aabb: Sequence[int],
        dim: Sequence[int],
        value: builtins.float,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str | None = None,
    ) -> "SparseTensor":
        """`dim` = (B, C) of `value`, on every voxel from `aabb[:3]` to `aabb[3:]` inclusive."""
        if len(aabb) != 6 or len(dim) != 2:
            raise ArgumentError(f"aabb needs 6 numbers and dim 2, not {len(aabb)} and {len(dim)}")
        bounds = ((0, dim[0] - 1), *zip(aabb[:3], aabb[3:], strict=True))
        if any(high + 1 < low for low, high in bounds):
            raise ArgumentError(f"aabb {list(aabb)} and dim {list(dim)} give a negative size")
        axes = [torch.arange(low, high + 1, device=device) for low, high in bounds]
        coords = torch.cartesian_prod(*axes)
        feats = torch.full((len(coords), dim[1]), value, dtype=dtype, device=device)
        return SparseTensor(feats, coords, dim)

    def register_spatial_cache(self, key: Hashable, value: Any) -> None:
        """Keep `value` for this tensor and those derived from it, at this scale."""
        self._spatial_cache.setdefault(str(self._scale), {})[key] = value

    def get_spatial_cache(self, key: Hashable = None) -> Any:
        """What was kept at this scale under `key`, or None. With no key, all of it."""
        compartment = self._spatial_cache.get(str(self._scale), {})
        return compartment if key is None else compartment.get(key)

    def __getitem__(self, index: int | slice | Tensor) -> "SparseTensor":
        """The chosen items, numbered from 0."""
        layout = self.layout
        spans = [layout[item] for item in _chosen_items(index, len(layout))]
        feats, coords = [self.feats[:0]], [self.coords[:0]]
        for number, rows in enumerate(spans):
            feats.append(self.feats[rows])
            coords.append(self.coords[rows].clone())
            coords[-1][:, 0] = number
        return SparseTensor(torch.cat(feats), torch.cat(coords), (len(spans),))

    def __iter__(self) -> Iterator["SparseTensor"]:
        return (self[item] for item in range(self.shape[0]))

    def __neg__(self) -> "SparseTensor":
        return self.replace(-self.feats)

    def __add__(self, other: _Operand) -> "SparseTensor":
        return self._combine(other, torch.add)

    def __sub__(self, other: _Operand) -> "SparseTensor":
        return self._combine(other, torch.sub)

    def __mul__(self, other: _Operand) -> "SparseTensor":
        return self._combine(other, torch.mul)

    def __truediv__(self, other: _Operand) -> "SparseTensor":
        return self._combine(other, torch.div)

    def __rsub__(self, other: _Operand) -> "SparseTensor":
        return self._combine(other, lambda feats, left: torch.sub(left, feats))

    def __rtruediv__(self, other: _Operand) -> "SparseTensor":
        return self._combine(other, lambda feats, left: torch.div(left, feats))

    __radd__ = __add__
    __rmul__ = __mul__

    def _combine(self, other: object, op: Callable[[Tensor, Any], Tensor]) -> "SparseTensor":
        if isinstance(other, SparseTensor):
            _check_rows([self, other])
            other = other.feats
        elif isinstance(other, Tensor) and _expands_to(other.shape, self.shape):
            leading = (1,) * (self.dim() - other.ndim)
            other = _spread(self, other.reshape(leading + other.shape))
        elif not isinstance(other, Tensor | Number):
            return NotImplemented  # type: ignore[no-any-return]
        if isinstance(other, Tensor) and not _broadcasts(other.shape, self.feats.shape):
            raise ArgumentError(
                f"an operand of shape {list(other.shape)} does not match the items, "
                f"{list(self.shape)}, or the rows, {list(self.feats.shape)}"
            )
        return self.replace(op(self.feats, other))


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
    if other.shape[:1] != items[:1] or not _expands_to(row, items[1:]):
        raise ArgumentError(
            f"other has shape {list(other.shape)}, which does not match the items, {list(items)}"
        )
    per_item = other.reshape(len(other), *(1,) * (input.dim() - 1 - len(row)), *row)
    spread = _spread(input, per_item).expand_as(input.feats)
    return spread.clone(memory_format=torch.contiguous_format)


def sparse_batch_op(
    input: SparseTensor, other: Tensor, op: Callable[[Tensor, Tensor], Tensor] = torch.add
) -> SparseTensor:
    """`op` of each row and its item's entry of `other`."""
    spread = sparse_batch_broadcast(input, other)
    return input.replace(op(input.feats, spread))


def sparse_cat(inputs: Sequence[SparseTensor], dim: int = 0) -> SparseTensor:
    """Append items (`dim` 0), or join features on the first input's voxels."""
    if not inputs:
        raise ArgumentError("sparse_cat needs at least one tensor")
    feats = [sparse("each input", each).feats for each in inputs]
    if dim not in (0, -inputs[0].dim()):
        _check_rows(inputs)
        return inputs[0].replace(torch.cat(feats, dim))
    if len({each.shape[1:] for each in feats}) > 1:
        rows = [list(each.shape[1:]) for each in feats]
        raise ArgumentError(f"the tensors' rows do not match: they have the shapes {rows}")
    coords, batch_size = [], 0
    for each in inputs:
        coords.append(each.coords + each.coords.new_tensor((batch_size, 0, 0, 0)))
        batch_size += each.shape[0]
    return SparseTensor(torch.cat(feats), torch.cat(coords), (batch_size,))


def sparse_unbind(input: SparseTensor, dim: int) -> list[SparseTensor]:
    """The items (`dim` 0), or the slices of the features along `dim`."""
    if dim in (0, -sparse("input", input).dim()):
        return list(input)
    return [input.replace(feats) for feats in input.feats.unbind(dim)]


def _spread(x: SparseTensor, per_item: Tensor) -> Tensor:
    """`per_item` [B or 1, ...], cast like the features and ready to broadcast against them."""
    per_item = per_item.to(x.device, x.dtype)
    return per_item if len(per_item) == 1 else per_item.index_select(0, x.grid.voxels.items)


def _expands_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)


def _broadcasts(first: Sequence[int], second: Sequence[int]) -> bool:
    pairs = zip(reversed(first), reversed(second), strict=False)
    return all(a == b or 1 in (a, b) for a, b in pairs)


def _bounds(layout: Sequence[slice]) -> list[tuple[int, int]]:
    return [(rows.start or 0, rows.stop) for rows in layout]


def _check_rows(tensors: Sequence[SparseTensor]) -> None:
    counts = [len(each.feats) for each in tensors]
    if len(set(counts)) > 1:
        raise ArgumentError(f"the tensors' rows do not match: they have {counts} voxels")


def _chosen_items(index: object, batch_size: int) -> Sequence[int]:
    if isinstance(index, slice):
        return range(batch_size)[index]
    if isinstance(index, int):
        items = [index]
    elif not isinstance(index, Tensor):
        raise ArgumentError(f"items are chosen by an int, a slice or a tensor, not by {index!r}")
    elif index.dtype == torch.bool and index.shape == (batch_size,):
        items = index.nonzero()[:, 0].tolist()
    elif index.dtype in _SIGNED and index.ndim == 1:
        items = index.tolist()
    else:
        raise ArgumentError(
            f"an index tensor must be bool [{batch_size}] or 1-D signed integers, not "
            f"{index.dtype} {list(index.shape)}"
        )
    for item in items:
        if not -batch_size <= item < batch_size:
            raise ItemIndexError(f"item {item} is out of range for a batch of {batch_size}")
    return items
