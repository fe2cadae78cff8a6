"""An epilogue in two parts: what is the same over a channel, and what is left for each pixel.

It is compiled apart from the kernels that call it, which take far longer.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from braze import expr
from braze.backends.base import conv_calls
from braze.backends.cpu.arguments import Subroutine, Workspace
from braze.backends.cpu.language import Array, Kernel, Lanes, Value, where
from braze.backends.cpu.launch import kernel
from braze.backends.cpu.lowering import OPERATORS
from braze.runtime.arithmetic import round_up

# What a value varies with. These are also the ranks of such operands.
_NOTHING, _CHANNEL, _PIXEL = 0, 2, 3
_MOST_LANES = 16


class Block(NamedTuple):
    """What a kernel passes to the epilogue: the values of channels `top` to `bottom`.

    They are `length` pixels from `pixel` on, in rows `pitch` apart at the address `values`. A
    thread must pass all the blocks of a band of channels, `first` to `stop`, in order.
    """

    image: Value
    first: Value
    stop: Value
    top: Value
    bottom: Value
    pixel: Value
    length: Value
    values: Value
    pitch: Value


class _Parts(NamedTuple):
    steps: tuple[expr.Expr, ...]
    varies: tuple[int, ...]  # By step.
    hoisted: tuple[int, ...]  # The steps that are computed for a channel, and read for its pixels.
    result: int


def bind_epilogue(call: conv_calls.Windowed, out: Tensor, band: int) -> Subroutine:
    """What finishes and stores a `Block`, for bands of at most `band` channels."""
    ranks = tuple(each.ndim if isinstance(each, Tensor) else _NOTHING for each in call.operands)
    parts = _divide(call.epilogue, ranks)
    shape = 1, len(parts.hoisted) + 1, round_up(band, _MOST_LANES)
    tables = Workspace(torch.int64, shape, per_thread=True)  # Any dtype fits.
    return windowed_epilogue.bind(len(Block._fields), call.operands, out, tables, parts=parts)


@lru_cache(maxsize=1024)
def _divide(program: expr.Let, ranks: tuple[int, ...]) -> _Parts:
    varies: list[int] = []
    assert isinstance(program.result, expr.Local)
    needed = {program.result.index}
    for step in program.steps:
        sources = expr.operands_of(step)
        if isinstance(step, expr.Input):
            varies.append((_PIXEL, *ranks)[step.index])
        else:
            varies.append(max((varies[each] for each in sources), default=_NOTHING))
        needed.update(sources if varies[-1] == _PIXEL else ())
    hoisted = sorted(each for each in needed if varies[each] == _CHANNEL)
    return _Parts(program.steps, tuple(varies), tuple(hoisted), program.result.index)


@kernel
def windowed_epilogue(k: Kernel, *arguments: Value, parts: _Parts) -> None:
    block = Block(*arguments[: len(Block._fields)])
    _finish(k, block, *arguments[len(Block._fields) :], parts=parts)  # type: ignore[arg-type,misc]


def _finish(
    k: Kernel,
    block: Block,
    operands: Sequence[Array | Value],
    out: Array,
    workspace: Array,
    parts: _Parts,
) -> None:
    def evaluate(level: int, index: tuple[Value | Lanes, ...], values: dict[int, Value]) -> None:
        """Add the steps that vary at this level, and those that never do."""
        for number, (step, varies) in enumerate(zip(parts.steps, parts.varies, strict=True)):
            if varies in (_NOTHING, level) and number not in values:
                if isinstance(step, expr.Input):
                    operand = operands[step.index - 1]
                    values[number] = operand[index] if isinstance(operand, Array) else operand
                else:
                    values[number] = expr.evaluate(step, (), OPERATORS, values)

    tables = {number: workspace.at(k.thread, row) for row, number in enumerate(parts.hoisted)}
    with k.loop(0, where(block.top == block.first, block.stop - block.first, 0), k.lanes) as start:
        values: dict[int, Value] = {}
        evaluate(_CHANNEL, (block.image, Lanes(block.first + start, k.lanes, block.stop)), values)
        for number in parts.hoisted:
            tables[number] = tables[number].view(values[number].dtype, 1)
            tables[number][Lanes(start, k.lanes)] = values[number]

    # The block after a band's last is most often the first of the next pixels.
    is_last = block.bottom == block.stop
    down = where(is_last, block.first, block.bottom) - block.top
    across = where(is_last, block.length, 0)
    streams = [x for x in (out, *operands) if isinstance(x, Array) and len(x.shape) == _PIXEL]
    rows = Array.dense(block.values, torch.float32, 1, block.pitch)
    own = [n for n, step in enumerate(parts.steps) if step == expr.Input(0)]
    with k.loop(block.top, block.bottom) as channel:
        known = {number: table[channel - block.first] for number, table in tables.items()}
        for each in streams:
            each.prefetch(block.image, channel + down, block.pixel + across + block.length - 1)
        for i in k.vectors(block.length):
            for each in streams:
                each.prefetch(block.image, channel + down, block.pixel + across + i.start)
            values = known | dict.fromkeys(own, rows[channel - block.top, Lanes(i.start, i.count)])
            index = block.image, channel, i + block.pixel
            evaluate(_PIXEL, index, values)
            out[index] = values[parts.result]
