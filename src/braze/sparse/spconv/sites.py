"""A checked copy of a tensor's indices, and the links that a sliding window makes from them."""

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from braze.errors import ArgumentError
from braze.ops import checks
from braze.ops.sparse import neighbour_map

Shape = tuple[int, ...]

_LONGEST_AXIS = 1 << 29
_MOST_CELLS = 1 << 62


class Window(NamedTuple):
    """A kernel's sizes, with a number for each axis."""

    size: Shape
    stride: Shape
    padding: Shape
    dilation: Shape


class Sites:
    """Rows of (batch, *axes) within `shape`, which is (batch size, *spatial shape).

    They may be in any order, and may repeat. They never change, so their maps never go stale.
    Tensors here are ordinary ones even in inference mode: a later backward pass may need them.
    """

    def __init__(self, indices: Tensor, shape: Shape) -> None:
        _check_size(shape)
        checks.indices("indices", indices, ("voxels", len(shape)))
        for column, length in enumerate(shape):
            limit = "batch_size" if column == 0 else f"spatial_shape[{column - 1}]"
            name = f"with {limit} = {length}, column {column} of indices"
            checks.within(name, indices[:, column], 0, length - 1)
        with torch.inference_mode(False):
            self.indices = indices.to(torch.int32, copy=True, memory_format=torch.contiguous_format)
        self.shape = shape
        self._maps: dict[tuple[Shape, Shape], Tensor] = {}

    def __len__(self) -> int:
        return len(self.indices)

    def matches(self, indices: Tensor, shape: Shape) -> bool:
        """Whether these are the same sites, in this order and on this device."""
        is_alike = shape == self.shape and indices.device == self.indices.device
        return is_alike and torch.equal(indices, self.indices)

    def submanifold_map(self, size: Shape, dilation: Shape) -> Tensor:
        """[taps, sites], for a kernel centred on each site. It is made once."""
        if (size, dilation) not in self._maps:
            axes = (
                range(-(s // 2) * d, s // 2 * d + 1, d) for s, d in zip(size, dilation, strict=True)
            )
            with torch.inference_mode(False):
                offsets = self.indices.new_tensor(list(product(*axes)))
                grid_size = int(self.indices[:, 1:].max()) + 1 if len(self) else 1
                found = neighbour_map(self.indices, self.indices, offsets, grid_size=grid_size)
                # Where sites repeat, each still reads its own row at the centre.
                found[len(found) // 2] = torch.arange(len(self), device=found.device)
            self._maps[size, dilation] = found
        return self._maps[size, dilation]


class Links(NamedTuple):
    """Link `n` takes `source`'s row `rows[n]`, by tap `taps[n]`, to `target`'s row `sites[n]`."""

    source: Sites
    target: Sites
    window: Window
    taps: Tensor
    rows: Tensor
    sites: Tensor

    def forward_map(self) -> Tensor:
        """[taps, target rows]. Of source rows that repeat, the first counts."""
        return self._map(self.sites, len(self.target), self.rows)

    def inverse_map(self) -> Tensor:
        """[taps, source rows]: the same links, followed backwards."""
        return self._map(self.rows, len(self.source), self.sites)

    def _map(self, readers: Tensor, count: int, read: Tensor) -> Tensor:
        found = read.new_full((math.prod(self.window.size), count), -1, dtype=torch.int32)
        places = self.taps * count + readers
        found.view(-1).scatter_reduce_(0, places, read.int(), "amin", include_self=False)
        return found


@torch.inference_mode(False)
def link(source: Sites, window: Window, spatial_shape: Sequence[int], transposed: bool) -> Links:
    """Slide `window` over `source`. The target is every site in the shape that it reaches, sorted.

    Links grow an axis at a time, so the work follows their number and not the kernel's volume.
    """
    shape = (source.shape[0], *spatial_shape)
    if min(spatial_shape) < 1:
        raise ArgumentError(
            f"a window of {list(window.size)} turns spatial_shape {list(source.shape[1:])} into "
            f"{list(spatial_shape)}, which is empty"
        )
    _check_size(shape)
    keys, *columns = source.indices.long().unbind(1)
    rows, taps = torch.arange(len(source), device=keys.device), torch.zeros_like(keys)
    for column, length, size, *sizes in zip(columns, spatial_shape, *window, strict=True):
        places = _reached(column, length, size, *sizes, transposed=transposed).index_select(0, rows)
        kept, tap = (places >= 0).nonzero().unbind(1)
        rows, taps, keys = (each.index_select(0, kept) for each in (rows, taps, keys))
        taps = torch.add(tap, taps, alpha=size)
        keys = torch.add(places.take(torch.add(tap, kept, alpha=size)), keys, alpha=length)
    distinct, sites = torch.unique(keys, return_inverse=True)
    return Links(source, Sites(indices_of(distinct, shape), shape), window, taps, rows, sites)


def _reached(column: Tensor, length: int, *sizes: int, transposed: bool) -> Tensor:
    """[rows, taps]: the place along one axis that each tap takes each row to, or a negative one."""
    size, stride, padding, dilation = sizes
    offsets = torch.arange(size, device=column.device) * dilation - padding
    if transposed:
        places = (column * stride)[:, None] + offsets
    else:  # Division is slow, so rows and taps are each divided alone.
        places = (column // stride)[:, None] - offsets // stride
        places.masked_fill_((column % stride)[:, None] != offsets % stride, -1)
    return places.masked_fill_(places >= length, -1)


def keys_of(indices: Tensor, shape: Shape) -> Tensor:
    """Each row's place in a dense array of `shape`."""
    return (indices * _strides(indices, shape)).sum(1)


def indices_of(keys: Tensor, shape: Shape) -> Tensor:
    """The inverse of `keys_of`."""
    return (keys[:, None] // _strides(keys, shape) % keys.new_tensor(shape)).int()


def _strides(like: Tensor, shape: Shape) -> Tensor:
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return like.new_tensor(strides, dtype=torch.int64)


def _check_size(shape: Shape) -> None:
    if max(shape) > _LONGEST_AXIS or math.prod(shape) > _MOST_CELLS:
        raise ArgumentError(f"a grid of {list(shape)} has over 2**62 cells, or 2**29 on one axis")
