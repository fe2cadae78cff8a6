"""An epilogue in two parts: what is the same over a channel, and what is left for each pixel."""

from collections.abc import Sequence
from enum import IntEnum
from functools import cache

import torch

from braze import expr
from braze.backends.cpu.language import Array, Int, Kernel, Lanes, Value
from braze.backends.cpu.lowering import OPERATORS, lower
from braze.runtime.arithmetic import round_up


class _Varies(IntEnum):
    NEVER = 0
    BY_CHANNEL = 2  # These are the ranks of such operands.
    BY_PIXEL = 3


@cache
def canonical(epilogue: expr.Let) -> expr.Let:
    """With the operands of sums and products in order, so that `a + b` shares `b + a`'s kernel."""

    def ordered(step: expr.Expr) -> expr.Expr:
        if isinstance(step, expr.Apply) and step.operator in ("add", "mul"):
            return expr.Apply(step.operator, tuple(map(expr.Local, sorted(expr.operands_of(step)))))
        return step

    return expr.Let(tuple(map(ordered, epilogue.steps)), epilogue.result)


class Epilogue:
    """Finishes the values of up to `most` channels of one image at a time, and stores them."""

    def __init__(
        self, k: Kernel, program: expr.Let, operands: Sequence[Array | Value], out: Array, most: int
    ) -> None:
        self._k, self._program, self._operands, self._out = k, program, operands, out
        ranks = [3, *(len(each.shape) if isinstance(each, Array) else 0 for each in operands)]
        self._varies: list[int] = []
        for step in program.steps:
            sources = (self._varies[number] for number in expr.operands_of(step))
            is_input = isinstance(step, expr.Input)
            self._varies.append(ranks[step.index] if is_input else max(sources, default=0))
        late = [x for x, varies in self._steps() if varies == _Varies.BY_PIXEL]
        needed = {n for step in late for n in expr.operands_of(step)}
        assert isinstance(program.result, expr.Local)
        needed.add(program.result.index)
        self._tables = {  # Each has room for any dtype.
            number: k.scratch(torch.int64, round_up(most, k.lanes))
            for number in sorted(needed)
            if self._varies[number] == _Varies.BY_CHANNEL
        }

    def _steps(self) -> list[tuple[expr.Expr, int]]:
        return list(zip(self._program.steps, self._varies, strict=True))

    def begin(self, image: Value, first: Value, count: Value) -> None:
        """Work out what is the same over each of these channels, such as a batch norm's scale."""
        k, self._image, self._first = self._k, image, first
        with k.loop(0, count, k.lanes) as start:
            channels = Lanes(start, k.lanes, count) + first
            inputs = self._inputs(_Varies.BY_CHANNEL, image, channels)
            values = self._evaluate(_Varies.BY_CHANNEL, inputs, {})
            for number, table in self._tables.items():
                self._tables[number] = table.view(values[number].dtype, *table.shape)
                self._tables[number][Lanes(start, k.lanes)] = values[number]

    def prefetch(self, channel: Value, pixel: Int) -> None:
        """Start to fetch what `store` will read and write there."""
        for each in (self._out, *self._operands):
            if isinstance(each, Array) and len(each.shape) == _Varies.BY_PIXEL:
                each.prefetch(self._image, channel, pixel)

    def store(self, channel: Value, sums: Array, first: Value, count: Value) -> None:
        """Finish `count` pixels of a channel from `first` on, whose values `sums` holds."""
        known = {n: table[channel - self._first] for n, table in self._tables.items()}
        for i in self._k.vectors(count):
            inputs = self._inputs(_Varies.BY_PIXEL, self._image, channel, i + first)
            inputs[0] = sums[Lanes(i.start, i.count)]
            values = self._evaluate(_Varies.BY_PIXEL, inputs, known)
            self._out[self._image, channel, i + first] = lower(self._program.result, [], values)

    def _inputs(self, rank: int, *index: Value | Lanes) -> dict[int, Value]:
        return {
            number: each[index] if isinstance(each, Array) else each
            for number, each in enumerate(self._operands, 1)
            if not isinstance(each, Array) or len(each.shape) == rank
        }

    def _evaluate(
        self, level: _Varies, inputs: dict[int, Value], known: dict[int, Value]
    ) -> dict[int, Value]:
        values = dict(known)
        for number, (step, varies) in enumerate(self._steps()):
            if varies in (_Varies.NEVER, level):
                values[number] = expr.evaluate(step, inputs, OPERATORS, values)
        return values
