"""Device functions that the kernels share.

Half precision is for storage and for matrix units only: all other arithmetic is in float32.
"""

import triton
import triton.language as tl

from braze.backends.triton.target import INTERPRETED

# The interpreter has no bfloat16 arithmetic, and truncates where it should round.
_EMULATE_BF16 = tl.constexpr(INTERPRETED)
_FANOUT = tl.constexpr(128)


@triton.jit
def tile_indices(tile, SIZE: tl.constexpr):
    """In 64 bits, so that any offset made from them is too."""
    return tl.cast(tile, tl.int64) * SIZE + tl.arange(0, SIZE)


@triton.jit
def narrow(x, DTYPE: tl.constexpr):
    """`x` as `DTYPE`, rounded to the nearest."""
    if _EMULATE_BF16 and tl.bfloat16 == DTYPE:
        bits = x.to(tl.float32).to(tl.uint32, bitcast=True)
        bits = tl.where(x != x, 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
        return bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(DTYPE)


@triton.jit
def widen(x):
    """`x` as an `expr` program sees it."""
    if x.dtype.is_floating():
        return x.to(tl.float32)
    else:
        return x


@triton.jit
def put(pointers, x, mask):
    tl.store(pointers, narrow(x, pointers.dtype.element_ty), mask)


@triton.jit
def load_tile(matrix, rows, columns, mask):
    pointers = matrix.data + rows[:, None] * matrix.stride + columns[None, :]
    return tl.load(pointers, mask, other=0).to(tl.float32)


@triton.jit
def store_tile(matrix, rows, columns, x, mask):
    put(matrix.data + rows[:, None] * matrix.stride + columns[None, :], x, mask)


@triton.jit
def load_within(pointers, mask, low, high):
    """Indices from memory, forced into range: a replay reads them with no check on the host."""
    return tl.minimum(tl.maximum(tl.load(pointers, mask, other=0).to(tl.int64), low), high)


@triton.jit
def dot(a, b, total, PRECISION: tl.constexpr):
    """`total + a @ b` on the matrix units, rounding neither operand.

    A `PRECISION` of "fma" says that there are none, so that nothing is gained by splitting.
    """
    if PRECISION == "fma":
        return tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="ieee")
    elif _EMULATE_BF16 and a.dtype == tl.bfloat16:
        return tl.dot(a.to(tl.float32), b.to(tl.float32), total)
    elif a.dtype == b.dtype and a.dtype != tl.float32:
        return tl.dot(a, b, total)
    elif a.dtype == tl.float32 and b.dtype == tl.bfloat16:
        # A float32 is the sum of three bfloat16, which multiply twice as fast as TF32.
        high = narrow(a, tl.bfloat16)
        rest = a - high.to(tl.float32)
        middle = narrow(rest, tl.bfloat16)
        low = narrow(rest - middle.to(tl.float32), tl.bfloat16)
        return dot(high, b, dot(middle, b, dot(low, b, total, PRECISION), PRECISION), PRECISION)
    else:
        return tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision=PRECISION)


@triton.jit
def find_span(starts, spans, rows, tile, SCALE: tl.constexpr, TILE: tl.constexpr):
    """Map a tile to its span of `starts`: the span, its first row and length, and the tile in it.

    Each row counts `SCALE` times. Span `s` owns the tiles from `starts[s] * SCALE // TILE + s` on,
    so a grid of `rows * SCALE // TILE + spans` covers all, whatever the lengths, with no help
    from the host. A tile may lie past its span's end.
    """
    span = tl.full((), 0, tl.int64)
    remaining = tl.cast(spans, tl.int64)
    while remaining > 1:
        step = (remaining + _FANOUT - 1) // _FANOUT
        probes = span + tl.arange(0, _FANOUT) * step
        is_later = (probes > span) & (probes < spans)
        owned = tl.load(starts + probes, is_later, other=0).to(tl.int64) * SCALE // TILE + probes
        span += tl.sum((is_later & (owned <= tile)).to(tl.int64)) * step
        remaining = step
    first = load_within(starts + span, True, 0, rows)
    length = load_within(starts + span + 1, True, first, rows) - first
    return span, first, length, tl.maximum(tile - first * SCALE // TILE - span, 0)
