"""The int8 and int4 formats on a GPU: rotating inputs, and widening weights.

A GPU's half-precision matrix units outrun its memory, so inputs are not quantised. They are
rotated and kept in bfloat16, and weights widen in registers.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from braze.backends.base.formats import BLOCK, INT4
from braze.backends.reference.weights import RowMajorWeight
from braze.backends.triton.kernels.common import dot, load_tile, narrow, store_tile, tile_indices
from braze.backends.triton.launch import kernel, matrix
from braze.backends.triton.target import RowTile, Target, tiles

_BLOCK = tl.constexpr(BLOCK)
_GROUP = tl.constexpr(INT4.group)
# Each int4 level lies within 15 of a line, so one 64-bit word serves as the whole table.
_LOWEST, _SLOPE = tl.constexpr(INT4.integers[0]), tl.constexpr(5)
_ABOVE_LINE = tl.constexpr(
    sum(
        level - _LOWEST.value - _SLOPE.value * code << 4 * code
        for code, level in enumerate(INT4.integers)
    )
)


@triton.jit
def load_weights(codes, scales, rows, is_row, first, DEPTH: tl.constexpr, SIZE: tl.constexpr):
    """`SIZE` rotated weights of each of `rows`, from `first` on, in float32.

    The two halves of an int4 group come interleaved, as they lie in its bytes.
    """
    IS_INT4: tl.constexpr = codes.dtype.element_ty == tl.uint8
    GROUP: tl.constexpr = _GROUP if IS_INT4 else _BLOCK
    BYTES: tl.constexpr = _GROUP // 2 if IS_INT4 else _BLOCK
    groups = first // GROUP + tl.arange(0, SIZE // GROUP)
    mask = is_row[:, None] & (groups < DEPTH // GROUP)[None, :]
    places = rows[:, None] * (DEPTH // GROUP) + groups[None, :]
    pointers = codes + places[:, :, None] * BYTES + tl.arange(0, BYTES)[None, None, :]
    levels = tl.load(pointers, mask[:, :, None], other=0)
    if IS_INT4:
        pairs = tl.join(levels & 15, levels >> 4).to(tl.int32)
        above = (tl.full((), _ABOVE_LINE, tl.uint64) >> (4 * pairs).to(tl.uint64)).to(tl.int32)
        levels = _LOWEST + _SLOPE * pairs + (above & 15)
        levels = tl.reshape(levels, (rows.shape[0], SIZE // GROUP, GROUP))
    else:
        levels ^= -128
    scaled = (
        levels.to(tl.float32) * tl.load(scales + places, mask, other=0).to(tl.float32)[:, :, None]
    )
    return tl.reshape(scaled, (rows.shape[0], SIZE))


@triton.jit
def rotate(x, IS_INT4: tl.constexpr, BACK: tl.constexpr):
    """Each block of a tile times the Hadamard matrix, to or from the order of `load_weights`."""
    plain = tl.arange(0, _BLOCK)
    stored = plain
    if IS_INT4:
        stored = plain // _GROUP * _GROUP + plain % _GROUP // 2 + plain % 2 * (_GROUP // 2)
    common_bits = stored[:, None] & plain[None, :] if BACK else plain[:, None] & stored[None, :]
    parity = common_bits ^ common_bits >> 4
    parity ^= parity >> 2
    parity ^= parity >> 1
    hadamard = narrow(tl.where(parity & 1 == 1, -(_BLOCK**-0.5), _BLOCK**-0.5), tl.bfloat16)
    blocks = tl.reshape(x, (x.numel // _BLOCK, _BLOCK))
    rotated = dot(blocks, hadamard, tl.full(blocks.shape, 0, tl.float32), "ieee")
    return tl.reshape(rotated, x.shape)


@kernel
def stage_rows(
    x,
    gain,
    balance,
    out,
    n_rows,
    eps,
    DEPTH: tl.constexpr,
    PADDED: tl.constexpr,
    IS_INT4: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """RMS-normalise rows if there is a gain, and balance and rotate them if there is a balance."""
    rows = tile_indices(tl.program_id(0), ROWS)
    is_row = (rows < n_rows)[:, None]
    columns = tile_indices(tl.program_id(1), COLUMNS)
    values = load_tile(x, rows, columns, is_row & (columns < DEPTH)[None, :])
    if gain is not None:
        squares = tl.full((ROWS, COLUMNS), 0, tl.float32)
        for first in range(0, DEPTH, COLUMNS):
            others = first + tl.arange(0, COLUMNS)
            piece = load_tile(x, rows, others, is_row & (others < DEPTH)[None, :])
            squares += piece * piece
        values *= tl.rsqrt(tl.sum(squares, 1) / DEPTH + eps)[:, None]
        values *= tl.load(gain + columns, columns < DEPTH, other=0).to(tl.float32)[None, :]
    if balance is not None:
        values *= tl.load(balance + columns, columns < DEPTH, other=0)[None, :]
        values = rotate(values, IS_INT4, False)
    store_tile(out, rows, columns, values, is_row & (columns < PADDED)[None, :])


def padded(depth: int) -> int:
    return tiles(depth, BLOCK) * BLOCK


def rotation_tile(depth: int, target: Target) -> RowTile:
    return target.row_tile(padded(max(depth, 1)), 1 << 11)


def staged(
    x: Tensor, weight: RowMajorWeight, gain: Tensor | None, eps: float, target: Target
) -> Tensor:
    """`x` as the matmul core multiplies it by `weight`."""
    rows, depth = x.shape
    balance = None if isinstance(weight.matrix, Tensor) else weight.matrix.balance
    if balance is not None:
        out = x.new_empty((rows, padded(depth)), dtype=torch.bfloat16)
    elif gain is not None:
        out = x.new_empty(x.shape, dtype=torch.float32)
    else:
        return x
    tile = rotation_tile(depth, target)
    stage_rows(
        (tiles(rows, tile.rows), tiles(out.shape[1], tile.columns)),
        *(matrix(x), gain, balance, matrix(out), rows, eps),
        DEPTH=depth,
        PADDED=out.shape[1],
        IS_INT4=weight.format == INT4,
        **tile.constants,
    )
    return out
