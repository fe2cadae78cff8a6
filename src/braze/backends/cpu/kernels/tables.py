"""Embedding and rotary: kernels that look a row up for each token."""

from collections.abc import Sequence

from torch import Tensor

from braze.backends.base import calls
from braze.backends.cpu.kernels.matmul.weights import PanelWeight
from braze.backends.cpu.language import Array, Kernel, Lanes, Value, fma
from braze.backends.cpu.launch import kernel


def launch_embedding(call: calls.Embedding, outs: Sequence[Tensor]) -> None:
    if isinstance(call.table, PanelWeight):
        call.table.read_rows(call.ids, outs[0])
    else:
        embedding(call.ids, call.table, outs[0], width=call.table.shape[1])


def launch_rotary(call: calls.Rotary, outs: Sequence[Tensor]) -> None:
    shape = {"size": call.x.shape[2], "pairs": call.cos.shape[1], "interleaved": call.interleaved}
    rotary(call.x, call.positions, call.cos, call.sin, outs[0], target=None, **shape)


@kernel
def embedding(k: Kernel, ids: Array, table: Array, out: Array, *, width: int) -> None:
    """`out[n] = table[ids[n]]`."""
    with k.parallel(ids.size(0)) as n:
        row = k.checked(ids[n], 0, table.size(0) - 1)
        for i in k.vectors(width):
            out[n, i] = table[row, i]


@kernel
def rotary(
    k: Kernel,
    x: Array,
    positions: Array,
    cos: Array,
    sin: Array,
    out: Array,
    *,
    size: int,
    pairs: int,
    interleaved: bool,
) -> None:
    """Turn the first `pairs` pairs of every head by the angles of its token's position."""
    with k.parallel(x.size(0)) as token:
        position = k.checked(positions[token], 0, cos.size(0) - 1)
        with k.loop(x.size(1)) as head:
            source, result = x.at(token, head), out.at(token, head)
            for i in k.vectors(pairs):
                angle = cos[position, i], sin[position, i]
                if interleaved:
                    both = Lanes(2 * i.start, 2 * i.count, None if i.stop is None else 2 * pairs)
                    first, second = _turn(*source[both].halves(2), *angle)
                    woven = (lane // 2 + lane % 2 * i.count for lane in range(both.count))
                    result[both] = first.shuffle(woven, second)
                else:
                    result[i], result[i + pairs] = _turn(source[i], source[i + pairs], *angle)
            for i in k.vectors(size - 2 * pairs):
                result[i + 2 * pairs] = source[i + 2 * pairs]


def _turn(first: Value, second: Value, cos: Value, sin: Value) -> tuple[Value, Value]:
    return fma(first, cos, -(second * sin)), fma(second, cos, first * sin)
