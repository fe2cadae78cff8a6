"""Group norm over spans of rows.

Moments are taken over pieces of a fixed size and merged in order, in float64. So they are
accurate for millions of rows, and do not depend on the number of threads.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from braze.backends.base import sparse_calls as calls
from braze.backends.cpu.arguments import Workspace
from braze.backends.cpu.kernels.attention.schedule import span
from braze.backends.cpu.language import Array, Kernel, Value, Var, constant, fma, minimum
from braze.backends.cpu.launch import kernel

_PIECE = 64


def launch(call: calls.GroupNorm, outs: Sequence[Tensor]) -> None:
    (rows, width), items = call.x.shape, len(call.starts) - 1
    moments = Workspace(torch.float32, (rows // _PIECE + items + 1, 2, width))
    factors = Workspace(torch.float32, (items, 2, width))
    arguments = call.x, call.starts, call.gain, call.bias, call.eps, outs[0], moments, factors
    group_norm(*arguments, width=width, groups=call.groups)


class _Item(NamedTuple):
    """One span of rows. Its pieces have the numbers from `first_piece` on to themselves."""

    first: Value
    rows: Value
    first_piece: Value

    @staticmethod
    def of(k: Kernel, starts: Array, item: Value, rows: Value) -> "_Item":
        first, count = span(k, starts, item, rows)
        return _Item(first, count, first // _PIECE + item)

    @property
    def pieces(self) -> Value:
        return (self.rows + _PIECE - 1) // _PIECE

    def piece(self, number: Value) -> tuple[Value, Value]:
        """A piece's first row and number of rows."""
        return self.first + number * _PIECE, minimum(self.rows - number * _PIECE, _PIECE)


@kernel
def group_norm(
    k: Kernel,
    x: Array,
    starts: Array,
    gain: Array | None,
    bias: Array | None,
    eps: Value,
    out: Array,
    moments: Array,
    factors: Array,
    *,
    width: int,
    groups: int,
) -> None:
    """Measure each piece, merge the pieces of each item and group, and then normalise."""
    items, size = starts.size(0) - 1, width // groups

    @contextmanager
    def pieces() -> Iterator[tuple[Value, Value, Value, Value]]:
        with k.loop(items) as number:
            item = _Item.of(k, starts, number, x.size(0))
            with k.parallel(item.pieces) as piece:
                yield number, item.first_piece + piece, *item.piece(piece)

    with pieces() as (_, piece, top, rows):
        _measure(k, x.offset(top), rows, width, moments.at(piece))
    k.barrier()
    with k.parallel(items * groups) as task:
        number, first = task // groups, task % groups * size
        item = _Item.of(k, starts, number, x.size(0))
        mean, variance = _merge(k, item, moments.offset(item.first_piece, 0, first), size)
        with k.loop(first, first + size) as channel:
            factors[number, 0, channel] = mean
            scale = 1.0 / (variance + eps).sqrt()
            factors[number, 1, channel] = scale if gain is None else scale * gain[channel]
    k.barrier()
    with pieces() as (number, _, top, rows), k.loop(top, top + rows) as row:
        for i in k.vectors(width):
            result = (x[row, i] - factors[number, 0, i]) * factors[number, 1, i]
            out[row, i] = result if bias is None else result + bias[i]


def _measure(k: Kernel, x: Array, rows: Value, width: int, moments: Array) -> None:
    """Each channel's mean, and its sum of squares about that mean."""
    for i in k.vectors(width):
        moments[0, i] = moments[1, i] = 0.0
    with k.loop(rows) as row:
        for i in k.vectors(width):
            moments[0, i] += x[row, i]
    for i in k.vectors(width):
        moments[0, i] /= rows.to(torch.float32)
    with k.loop(rows) as row:
        for i in k.vectors(width):
            deviation = x[row, i] - moments[0, i]
            moments[1, i] = fma(deviation, deviation, moments[1, i])


def _merge(k: Kernel, item: _Item, moments: Array, size: int) -> tuple[Value, Value]:
    """The mean and variance of `size` channels over all of an item's pieces."""

    def average(term: Callable[[Value, Value, Value], Value]) -> Value:
        total = Var(constant(0, torch.float64))
        with k.loop(item.pieces) as piece, k.loop(size) as channel:
            mean, squares = (moments[piece, which, channel].to(torch.float64) for which in (0, 1))
            total.value += term(item.piece(piece)[1], mean, squares)
        return total.value / (item.rows * size)

    centre = average(lambda rows, mean, _: rows * mean)
    return centre, average(lambda rows, mean, own: own + rows * (mean - centre) * (mean - centre))
