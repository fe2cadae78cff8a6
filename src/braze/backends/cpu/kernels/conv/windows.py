"""Reading one tap of the windows of a vector of consecutive output pixels."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from braze.backends.cpu.language import (
    Array,
    Int,
    Kernel,
    Lanes,
    Value,
    concat,
    constant,
    minimum,
    where,
)

_FRACTION = 16

Reader = Callable[[Array], Value]
"""Gives a tap's values in one channel of an image, with the padding filled in."""


@dataclass(frozen=True, eq=False)
class _ChosenLanes(Lanes):
    """Lanes of which any may be unused. Those touch no memory."""

    chosen: Value | None = None

    @property
    def mask(self) -> Value | None:
        return self.chosen


class Run(NamedTuple):
    """The `lanes` of a vector whose windows are evenly spaced in memory.

    Lane `n`'s starts `n` strides after `start`, at row `top[n]` and column `left[n]`.
    """

    lanes: Value
    is_first: Value
    start: Value
    top: Value
    left: Value


class Windows:
    """The windows over `x` [batch, channels, height, width]. `rows` and `columns` are `Axis`."""

    def __init__(self, k: Kernel, x: Array, rows: Any, columns: Any, padding: float) -> None:
        self._k, self.rows, self.columns, self._padding = k, rows, columns, padding
        self._height, self._width, self._pitch = x.size(2), x.size(3), x.strides[2]
        self.pixels: Value = rows.outputs * columns.outputs
        self._lane = constant(range(k.lanes), torch.int32)
        self._reciprocal = ((1 << _FRACTION) + columns.outputs - 1) // columns.outputs
        # Then a row's windows carry on where the last row's ended, as with "same" padding.
        self._is_seamless = rows.stride * self._pitch == columns.outputs * columns.stride

    def place(self, pixel: Value) -> Value:
        """Where in a channel this output's window would start, were there no padding."""
        row, column = pixel // self.columns.outputs, pixel % self.columns.outputs
        start: Value = row * self.rows.stride * self._pitch + column * self.columns.stride
        return start

    @contextmanager
    def runs(self, pixel: Value) -> Iterator[Run]:
        """Loop over the runs of the vector that starts at this output pixel."""
        k, rows, columns = self._k, self.rows, self.columns
        first_row, across = pixel // columns.outputs, _int32(columns.outputs)
        along = self._lane + _int32(pixel % columns.outputs)
        # There is no division of vectors. The fraction is exact for rows shorter than a vector.
        fraction = along * _int32(self._reciprocal) >> _FRACTION
        below = where(across < k.lanes, fraction, _int32(along >= across))
        top = (below + _int32(first_row)) * _int32(rows.stride) - _int32(rows.padding)
        left = (along - below * across) * _int32(columns.stride) - _int32(columns.padding)
        exists = self._lane < _int32(self.pixels - pixel)
        count = minimum(below[-1] + 1, rows.outputs - first_row)
        with k.loop(where(self._is_seamless, 1, count)) as number:
            row = first_row + number
            start = (row * rows.stride - rows.padding) * self._pitch - columns.padding
            start += (pixel - row * columns.outputs) * columns.stride
            lanes = exists & ((below == _int32(number)) | self._is_seamless)
            yield Run(lanes, number == 0, start, top, left)

    def readers(self, run: Run, tap_row: Value, tap_column: Value) -> Iterator[Reader]:
        """A `for` over these writes its body for each way to read a tap, of which one runs.

        Lanes outside the run read as padding.
        """
        k, stride = self._k, self.columns.stride
        down, right = tap_row * self.rows.dilation, tap_column * self.columns.dilation
        row, column = run.top + _int32(down), run.left + _int32(right)
        is_inside = run.lanes & (row >= 0) & (row < _int32(self._height))
        is_inside &= (column >= 0) & (column < _int32(self._width))
        start = run.start + down * self._pitch + right

        mask: Value | None = is_inside
        loads_vectors = stride <= 2
        if not k.target.masks_loads:
            mask, loads_vectors = None, loads_vectors & (_int32(is_inside).min() != 0)
        for step, load in ((1, _consecutive), (2, _alternate)):
            with k.when(loads_vectors & (stride == step)):
                yield partial(self._filled, is_inside, partial(load, start, k.lanes, mask))
        with k.when(~loads_vectors):
            places = where(is_inside, self._lane.to(torch.int64) * stride + start, 0)
            yield partial(self._filled, is_inside, partial(_scattered, places))

    def _filled(self, is_inside: Value, load: Reader, channel: Array) -> Value:
        return where(is_inside, load(channel.view(channel.dtype, 1)), self._padding)


def _int32(value: Value) -> Value:
    return value.to(torch.int32)


def _consecutive(start: Int, lanes: int, mask: Value | None, memory: Array) -> Value:
    return memory[_ChosenLanes(start, lanes, chosen=mask)]


def _alternate(start: Int, lanes: int, mask: Value | None, memory: Array) -> Value:
    """Every second value. The loads overlap by one, so that neither passes the last value."""
    picks = [2 * lane + (2 * lane >= lanes) for lane in range(lanes)]
    masks: list[Value | None] = [None, None]
    if mask is not None:
        owners = [picks.index(n) if n in picks else lanes for n in range(2 * lanes)]
        spread = mask.shuffle(owners, constant(False, torch.bool, lanes))
        masks = [spread[:lanes], spread[lanes:]]
    low = _consecutive(start, lanes, masks[0], memory)
    return low.shuffle(picks, _consecutive(start + lanes - 1, lanes, masks[1], memory))


def _scattered(places: Value, memory: Array) -> Value:
    return concat([memory[places[lane]] for lane in range(places.lanes)])
