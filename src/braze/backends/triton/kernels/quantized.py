"""Staging the inputs of quantised weights on a GPU.

A GPU's half-precision matrix units outrun its memory, so inputs are not quantised. They are
kept in bfloat16, in the weights' order and rotation, and weights widen in registers.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from braze.backends.base.formats import BLOCK
from braze.backends.reference.weights import RowMajorWeight
from braze.backends.triton.kernels.codes import codes_of, stored_columns
from braze.backends.triton.kernels.common import dot, load_tile, narrow, store_tile, tile_indices
from braze.backends.triton.launch import kernel, matrix
from braze.backends.triton.target import RowTile, Target, tiles
from braze.runtime.arithmetic import round_up

_BLOCK = tl.constexpr(BLOCK)


@triton.jit
def rotate(x, INTERLEAVED: tl.constexpr, BACK: tl.constexpr):
    """Each block of a tile times the Hadamard matrix, to or from the order of `load_weights`."""
    plain = tl.arange(0, _BLOCK)
    stored = stored_columns(plain, INTERLEAVED)
    common_bits = stored[:, None] & plain[None, :] if BACK else plain[:, None] & stored[None, :]
    parity = common_bits ^ common_bits >> 4
    parity ^= parity >> 2
    parity ^= parity >> 1
    hadamard = narrow(tl.where(parity & 1 == 1, -(_BLOCK**-0.5), _BLOCK**-0.5), tl.bfloat16)
    blocks = tl.reshape(x, (x.numel // _BLOCK, _BLOCK))
    rotated = dot(blocks, hadamard, tl.full(blocks.shape, 0, tl.float32), "ieee")
    return tl.reshape(rotated, x.shape)


@triton.jit
def own_columns(
    order, places, DEPTH: tl.constexpr, PADDED: tl.constexpr, INTERLEAVED: tl.constexpr
):
    """The matrix's column that `load_weights` puts in each place; `DEPTH` or more for padding."""
    columns = stored_columns(places, INTERLEAVED)
    if order is not None:
        columns = tl.maximum(tl.load(order + columns, columns < PADDED, other=DEPTH), 0).to(
            tl.int64
        )
    return columns


@kernel
def stage_rows(
    x,
    gain,
    balance,
    order,
    out,
    n_rows,
    eps,
    DEPTH: tl.constexpr,
    PADDED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """RMS-normalise rows if there is a gain, and balance and rotate them if there is a balance."""
    rows = tile_indices(tl.program_id(0), ROWS)
    is_row = (rows < n_rows)[:, None]
    columns = tile_indices(tl.program_id(1), COLUMNS)
    sources = columns
    if balance is None:
        sources = own_columns(order, columns, DEPTH, PADDED, INTERLEAVED)
    values = load_tile(x, rows, sources, is_row & (sources < DEPTH)[None, :])
    if gain is not None:
        squares = tl.full((ROWS, COLUMNS), 0, tl.float32)
        for first in range(0, DEPTH, COLUMNS):
            others = first + tl.arange(0, COLUMNS)
            piece = load_tile(x, rows, others, is_row & (others < DEPTH)[None, :])
            squares += piece * piece
        values *= tl.rsqrt(tl.sum(squares, 1) / DEPTH + eps)[:, None]
        values *= tl.load(gain + sources, sources < DEPTH, other=0).to(tl.float32)[None, :]
    if balance is not None:
        values *= tl.load(balance + columns, columns < DEPTH, other=0)[None, :]
        values = rotate(values, INTERLEAVED, False)
    store_tile(out, rows, columns, values, is_row & (columns < PADDED)[None, :])


def rotation_tile(width: int, target: Target) -> RowTile:
    return target.row_tile(round_up(max(width, 1), BLOCK), 1 << 11)


def staged(
    x: Tensor, weight: RowMajorWeight, gain: Tensor | None, eps: float, target: Target
) -> Tensor:
    """`x` as the matmul core multiplies it by `weight`."""
    (rows, depth), source = x.shape, weight.matrix
    balance = order = None
    if not isinstance(source, Tensor):
        out = x.new_empty((rows, source.width), dtype=torch.bfloat16)
        balance, order = source.balance, source.order
    elif gain is not None:
        out = x.new_empty(x.shape, dtype=torch.float32)
    else:
        return x
    tile = rotation_tile(out.shape[1], target)
    stage_rows(
        (tiles(rows, tile.rows), tiles(out.shape[1], tile.columns)),
        *(matrix(x), gain, balance, order, matrix(out), rows, eps),
        DEPTH=depth,
        PADDED=out.shape[1],
        INTERLEAVED=codes_of(weight.format).interleaved.value,
        **tile.constants,
    )
    return out
