"""Norms along rows. A row stays in registers, so it is read once."""

from collections.abc import Sequence

import triton.language as tl
from torch import Tensor

from braze.backends.base import calls, sparse_calls
from braze.backends.triton.kernels.common import load_tile, narrow, put, store_tile, tile_indices
from braze.backends.triton.launch import heads, kernel, matrix, optional_matrix
from braze.backends.triton.target import Target, tiles

_SMALLEST_NORM = tl.constexpr(sparse_calls.SMALLEST_NORM)


@kernel
def norm(
    x,
    residual,
    gain,
    bias,
    out,
    sum_out,
    n_rows,
    eps,
    CENTRED: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    rows, columns = tile_indices(tl.program_id(0), ROWS), tl.arange(0, COLUMNS)
    mask = (rows < n_rows)[:, None] & (columns < WIDTH)[None, :]
    total = load_tile(x, rows, columns, mask)
    if residual is not None:
        total += load_tile(residual, rows, columns, mask)
        total = narrow(total, x.data.dtype.element_ty).to(tl.float32)
    values = total
    if CENTRED:
        values = tl.where(mask, values - tl.sum(values, 1, keep_dims=True) / WIDTH, 0)
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps)
    if gain is not None:
        values *= tl.load(gain + columns, columns < WIDTH).to(tl.float32)[None, :]
    if bias is not None:
        values += tl.load(bias + columns, columns < WIDTH).to(tl.float32)[None, :]
    tl.debug_barrier()  # An output may be an input, which other warps must have read by now.
    store_tile(out, rows, columns, values, mask)
    if residual is not None:
        store_tile(sum_out, rows, columns, total, mask)


@kernel
def head_norm(
    x,
    gain,
    out,
    n_heads,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    places, dims = tile_indices(tl.program_id(0), ROWS), tl.arange(0, COLUMNS)
    rows, head = (places // HEADS)[:, None], (places % HEADS)[:, None]
    mask = (places < n_heads)[:, None] & (dims < SIZE)[None, :]
    pointers = x.data + rows * x.stride + head * x.head_stride + dims[None, :]
    values = tl.load(pointers, mask, other=0).to(tl.float32)
    values /= tl.maximum(tl.sqrt(tl.sum(values * values, 1, keep_dims=True)), _SMALLEST_NORM)
    values *= load_tile(gain, places % HEADS, dims, mask) * SIZE**0.5
    put(out.data + rows * out.stride + head * out.head_stride + dims[None, :], values, mask)


def launch(call: calls.Norm, outs: Sequence[Tensor], target: Target) -> None:
    rows, width = call.x.shape
    tile = target.row_tile(width)
    norm(
        (tiles(rows, tile.rows),),
        *(matrix(call.x), optional_matrix(call.residual), call.gain, call.bias),
        *(matrix(outs[0]), None if call.residual is None else matrix(outs[1]), rows, call.eps),
        CENTRED=call.centred,
        WIDTH=width,
        **tile.constants,
    )


def launch_head_norm(call: sparse_calls.HeadNorm, outs: Sequence[Tensor], target: Target) -> None:
    rows, count, size = call.x.shape
    tile = target.row_tile(size)
    head_norm(
        (tiles(rows * count, tile.rows),),
        *(heads(call.x), matrix(call.gain), heads(outs[0]), rows * count),
        HEADS=count,
        SIZE=size,
        **tile.constants,
    )
