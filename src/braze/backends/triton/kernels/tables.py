"""Kernels that address rows by index: embeddings, rotary angles and the KV cache's slots."""

from collections.abc import Sequence

import triton.language as tl
from torch import Tensor

from braze.backends.base import calls
from braze.backends.base.formats import NONE
from braze.backends.reference.weights import RowMajorWeight
from braze.backends.triton.kernels import kv_codes, matmul, quantized
from braze.backends.triton.kernels.codes import load_weights
from braze.backends.triton.kernels.common import load_tile, narrow, put, store_tile, tile_indices
from braze.backends.triton.kernels.quantized import own_columns, rotate
from braze.backends.triton.launch import heads, kernel, matrix
from braze.backends.triton.target import Target, tiles


@kernel
def embedding(
    ids,
    table,
    balance,
    order,
    out,
    n_ids,
    n_rows,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    places, columns = tile_indices(tl.program_id(0), ROWS), tile_indices(tl.program_id(1), COLUMNS)
    rows = tl.load(ids + places, places < n_ids, other=-1).to(tl.int64)
    is_row = (rows >= 0) & (rows < n_rows)
    if table.scales is None:
        values = load_tile(table, rows, columns, is_row[:, None] & (columns < WIDTH)[None, :])
    else:
        values = load_weights(table, rows, is_row, tl.program_id(1) * COLUMNS, PADDED, COLUMNS)
        if balance is None:
            columns = own_columns(order, columns, WIDTH, PADDED, table.form.interleaved)
        else:
            values = rotate(values, table.form.interleaved, True)
            values *= tl.load(balance + columns, columns < WIDTH, other=0)[None, :]
    store_tile(out, places, columns, values, (places < n_ids)[:, None] & (columns < WIDTH)[None, :])


@kernel
def rotary(
    x,
    positions,
    cos,
    sin,
    out,
    n_heads,
    n_positions,
    INTERLEAVED: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    places, dims = tile_indices(tl.program_id(0), ROWS), tl.arange(0, COLUMNS)
    tokens, head, is_head = places // HEADS, places % HEADS, places < n_heads
    if INTERLEAVED:
        pairs, is_first, distance = dims // 2, dims % 2 == 0, 1
    else:
        pairs, is_first, distance = tl.where(dims < PAIRS, dims, dims - PAIRS), dims < PAIRS, PAIRS
    mask = is_head[:, None] & (dims < SIZE)[None, :]
    turns = is_head[:, None] & (dims < 2 * PAIRS)[None, :]
    pointers = (x.data + tokens * x.stride + head * x.head_stride)[:, None] + dims[None, :]
    values = tl.load(pointers, mask, other=0).to(tl.float32)
    partners = tl.load(pointers + tl.where(is_first, distance, -distance)[None, :], turns, other=0)

    rows = tl.load(positions + tokens, is_head, other=-1).to(tl.int64)
    has_angle = turns & ((rows >= 0) & (rows < n_positions))[:, None]
    across = partners.to(tl.float32) * load_tile(sin, rows, pairs, has_angle)
    turned = values * load_tile(cos, rows, pairs, has_angle)
    turned += tl.where(is_first[None, :], -across, across)
    tl.debug_barrier()  # The output may be `x`, which other warps must have read by now.
    pointers = (out.data + tokens * out.stride + head * out.head_stride)[:, None] + dims[None, :]
    put(pointers, tl.where(turns, turned, values), mask)


@kernel
def write_kv(
    key,
    value,
    key_cache,
    value_cache,
    slots,
    n_heads,
    n_slots,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    places = tile_indices(tl.program_id(0), ROWS)[:, None]
    dims = tile_indices(tl.program_id(1), COLUMNS)[None, :]
    tokens, head = places // HEADS, places % HEADS
    slot = tl.load(slots + tokens, places < n_heads, other=-1).to(tl.int64)
    page, offset, is_kept = slot // PAGE, slot % PAGE, (slot >= 0) & (slot < n_slots)

    mask = is_kept & (dims < SIZE)
    values = tl.load(key.data + tokens * key.stride + head * key.head_stride + dims, mask)
    pointers = key_cache.data + page * key_cache.stride + head * key_cache.head_stride
    values = values.to(tl.float32)
    stored = narrow(values, key_cache.data.dtype.element_ty).to(tl.float32)
    values = tl.where(tl.abs(stored) == float("inf"), float("nan"), values)
    put(pointers + dims * PAGE + offset, values, mask)

    mask = is_kept & (dims < VALUE_SIZE)
    values = tl.load(value.data + tokens * value.stride + head * value.head_stride + dims, mask)
    pointers = value_cache.data + page * value_cache.stride + head * value_cache.head_stride
    put(pointers + offset * VALUE_SIZE + dims, values.to(tl.float32), mask)


def launch_embedding(call: calls.Embedding, outs: Sequence[Tensor], target: Target) -> None:
    (rows, width), table = call.table.shape, call.table
    if isinstance(table, Tensor):
        table = RowMajorWeight.of(table, NONE, False, table.dtype)
    assert isinstance(table, RowMajorWeight)
    balance, order, padded = None, None, width
    if not isinstance(table.matrix, Tensor):
        balance, order, padded = table.matrix.balance, table.matrix.order, table.matrix.width
    tile = quantized.rotation_tile(padded, target)
    embedding(
        (tiles(len(call.ids), tile.rows), tiles(padded, tile.columns)),
        *(call.ids, matmul.weights_of(table), balance, order, matrix(outs[0]), len(call.ids), rows),
        WIDTH=width,
        PADDED=padded,
        **tile.constants,
    )


def launch_rotary(call: calls.Rotary, outs: Sequence[Tensor], target: Target) -> None:
    tokens, count, size = call.x.shape
    tile = target.row_tile(size)
    rotary(
        (tiles(tokens * count, tile.rows),),
        *(heads(call.x), call.positions, matrix(call.cos), matrix(call.sin), heads(outs[0])),
        *(tokens * count, len(call.cos)),
        INTERLEAVED=call.interleaved,
        HEADS=count,
        SIZE=size,
        PAIRS=call.cos.shape[1],
        **tile.constants,
    )


def launch_write_kv(call: calls.WriteKv, outs: Sequence[Tensor], target: Target) -> None:
    if not call.key_cache.is_floating_point():
        kv_codes.launch_write(call, outs, target)
        return
    (pages, count, size, page_size), value_size = call.key_cache.shape, call.value.shape[2]
    tile = target.row_tile(max(size, value_size))
    write_kv(
        (tiles(len(call.key) * count, tile.rows), tiles(max(size, value_size), tile.columns)),
        *map(heads, (call.key, call.value, call.key_cache, call.value_cache)),
        *(call.slots, len(call.key) * count, pages * page_size),
        HEADS=count,
        SIZE=size,
        VALUE_SIZE=value_size,
        PAGE=page_size,
        **tile.constants,
    )
