"""Where a tensor's elements lie, and arithmetic on that."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from braze.runtime.memory import prefer_huge_pages


class Layout(NamedTuple):
    """Element `index` of a tensor lies at `offset + sum(index * strides)` in its source."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    offset: int = 0

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The memory that is touched: an expanded dimension counts once."""
        sizes = (size for size, step in zip(self.shape, self.strides, strict=True) if step)
        return math.prod(sizes) * self.dtype.itemsize

    @property
    def extent(self) -> int:
        """The bytes from the first element to the end of the last."""
        reach = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return (reach + 1) * self.dtype.itemsize


class Index(NamedTuple):
    """An index into one dimension: `start + sum(steps * position)`, at a position in a box."""

    start: int
    steps: tuple[int, ...]

    def last(self, box: Sequence[int]) -> int:
        return self.start + sum(step * (n - 1) for step, n in zip(self.steps, box, strict=True))


def layout_of(tensor: Tensor, offset: int = 0) -> Layout:
    return Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype, offset)


def allocate(layout: Layout, device: torch.device) -> Tensor:
    shape, strides, dtype, _ = layout
    return prefer_huge_pages(torch.empty_strided(shape, strides, dtype=dtype, device=device))


def view(source: Tensor, layout: Layout) -> Tensor:
    return source.as_strided(layout.shape, layout.strides, source.storage_offset() + layout.offset)


def same_places(first: Layout, second: Layout) -> bool:
    """Whether shapes and strides agree. The stride of a dimension of size 1 means nothing."""
    return first.shape == second.shape and all(
        size == 1 or a == b
        for size, a, b in zip(first.shape, first.strides, second.strides, strict=True)
    )


def broadcast_shape(shapes: Sequence[Sequence[int]]) -> tuple[int, ...] | None:
    rank = max(map(len, shapes))
    columns = list(zip(*((1,) * (rank - len(x)) + tuple(x) for x in shapes), strict=True))
    return None if any(len({*x} - {1}) > 1 for x in columns) else tuple(map(max, columns))


def merged_stride(layout: Layout, dims: Sequence[int]) -> int | None:
    """The one stride that walks `dims`, outermost first, if there is one."""
    stride, reach = None, 0
    for dim in reversed([dim for dim in dims if layout.shape[dim] > 1]):
        if stride is None:
            stride = layout.strides[dim]
        elif layout.strides[dim] != reach:
            return None
        reach = layout.strides[dim] * layout.shape[dim]
    return stride or 0


def miniature(layout: Layout) -> Layout:
    """Sizes capped at 2, with the same order of strides and the same gaps.

    PyTorch lays out a result by those alone, so an operator run on miniatures shows its layout.
    """
    strides, reach, small_reach = {0: 0}, 1, 1
    for step in sorted(set(layout.strides) - {0}):
        size = max(n for n, each in zip(layout.shape, layout.strides, strict=True) if each == step)
        is_free = size == 1 and step < reach  # It lies inside a dimension, and spans nothing.
        strides[step] = small_reach - 1 if is_free else small_reach * (1 if step == reach else 3)
        if size > 1:
            reach, small_reach = step * size, strides[step] * 2
    shape = tuple(min(size, 2) for size in layout.shape)
    return Layout(shape, tuple(strides[step] for step in layout.strides), layout.dtype)


def enlarged(small: Layout, shape: Sequence[int]) -> Layout:
    """The dense layout of `shape` whose strides are in the order of those of `small`."""
    dims = list(zip(shape, small.strides, strict=True))
    strides = (math.prod(size for size, step in dims if step < own) for own in small.strides)
    return Layout(tuple(shape), tuple(strides), small.dtype)


def indices(window: Layout, dense: Layout) -> list[Index] | None:
    """Which element of `dense` each element of a window on it is, if no index wraps around."""
    order = sorted(range(len(dense.shape)), key=dense.strides.__getitem__, reverse=True)

    def unravel(distance: int) -> list[int]:
        index = [0] * len(order)
        for dim in order:
            if dense.shape[dim] > 1:
                index[dim], distance = divmod(distance, dense.strides[dim])
        return index

    axes = zip(window.shape, window.strides, strict=True)
    steps = [unravel(step if size > 1 else 0) for size, step in axes]
    result = [
        Index(start, tuple(each[dim] for each in steps))
        for dim, start in enumerate(unravel(window.offset))
    ]
    fits = all(index.last(window.shape) < n for index, n in zip(result, dense.shape, strict=True))
    return result if fits else None


def window_on(layout: Layout, index: Sequence[Index], box: Sequence[int]) -> Layout:
    """The elements at `index` of a tensor, which broadcasts to as many dimensions."""
    own = zip(index[len(index) - len(layout.shape) :], layout.shape, layout.strides, strict=True)
    used = [(each, step) for each, size, step in own if size > 1]
    strides = (sum(each.steps[axis] * step for each, step in used) for axis in range(len(box)))
    offset = layout.offset + sum(each.start * step for each, step in used)
    return Layout(tuple(box), tuple(strides), layout.dtype, offset)
