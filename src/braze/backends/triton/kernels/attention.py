"""The attention core: an online softmax over tiles of keys, which are packed, paged or listed.

A tile's rows are (query, head) pairs of one key head, so grouped heads share each key read.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from braze.backends.base import calls, sparse_calls
from braze.backends.triton.kernels.common import (
    dot,
    find_span,
    load_within,
    narrow,
    put,
    tile_indices,
)
from braze.backends.triton.kernels.kv_codes import load_rotated, rotate
from braze.backends.triton.kernels.maths import tanh
from braze.backends.triton.launch import heads, kernel
from braze.backends.triton.target import Target, power_of_two, tiles

Attention = calls.PagedAttention | calls.VarlenAttention | sparse_calls.IndexedAttention

_LARGEST_HEAD_BYTES = 1024  # Tiles of larger ones would not fit shared memory.
_MOST_SPLITS = 32
_FEWEST_SPLIT_KEYS = 256
_LOG2_E = tl.constexpr(math.log2(math.e))
# Queries and weights are scaled to this, well inside float16's range, before they are rounded.
_HALF_SCALE = tl.constexpr(1024.0)
_PAGE_MULTIPLE = tl.constexpr(16)


@triton.jit
def _product(a, b, total, IS_EXACT: tl.constexpr, PRECISION: tl.constexpr):
    """`total + a @ b`, for `a` within `_HALF_SCALE`. Unless exact, `a` is rounded as `b` is."""
    if not IS_EXACT:
        return dot(narrow(a, b.dtype), b, total, PRECISION)
    elif a.dtype == tl.float32 and b.dtype == tl.float16 and PRECISION != "fma":
        high = a.to(tl.float16)
        return tl.dot(high, b, tl.dot((a - high.to(tl.float32)).to(tl.float16), b, total))
    else:
        return dot(a, b, total, PRECISION)


@triton.jit
def _scaled_queries(q, scale, KEY_TYPE: tl.constexpr):
    """Queries as `_product` takes them, and what to multiply each row's scores by."""
    factors = tl.full((q.shape[0], 1), scale, tl.float32)
    if q.dtype != KEY_TYPE:
        q = q.to(tl.float32)
        unit = tl.maximum(tl.max(tl.abs(q), 1, keep_dims=True), 1e-30) / _HALF_SCALE
        q, factors = q / unit, factors * unit
    return q, factors


@triton.jit
def _load_keys(key, value, head, rows, is_key, dims, value_dims, SIZES: tl.constexpr):
    """Keys as [size, keys] and values as [keys, size]."""
    pointers = key.data + rows[None, :] * key.stride + head * key.head_stride + dims[:, None]
    keys = tl.load(pointers, is_key[None, :] & (dims < SIZES[0])[:, None], other=0)
    pointers = value.data + rows[:, None] * value.stride + head * value.head_stride
    mask = is_key[:, None] & (value_dims < SIZES[1])[None, :]
    return keys, tl.load(pointers + value_dims[None, :], mask, other=0)


@triton.jit
def _load_pages(
    key,
    value,
    head,
    table,
    pages,
    positions,
    first,
    stop,
    dims,
    value_dims,
    SIZES: tl.constexpr,
    PAGE: tl.constexpr,
):
    """Keys are masked in whole runs, so that they load as vectors. Stale ones spoil no other.

    With no `value`, the values are the keys' components `value_dims`.
    """
    in_run = positions // _PAGE_MULTIPLE * _PAGE_MULTIPLE < stop
    page, slots = load_within(table + positions // PAGE, in_run, 0, pages - 1), positions % PAGE
    is_seen = (positions >= first) & (positions < stop)
    pointers = key.data + head * key.head_stride + (page * key.stride + slots)[None, :]
    if key.data.dtype.element_ty.is_int():
        keys = tl.trans(load_rotated(key, head, page, slots, is_seen, dims, SIZES[0], True))
    else:
        mask = in_run[None, :] & (dims < SIZES[0])[:, None]
        keys = tl.load(pointers + dims[:, None] * PAGE, mask, 0)
    if key.data.dtype.element_ty.is_int():
        values = load_rotated(value, head, page, slots, is_seen, value_dims, SIZES[1], False)
    elif value is None:
        mask = in_run[None, :] & (value_dims < SIZES[1])[:, None]
        latents = tl.load(pointers + value_dims[:, None] * PAGE, mask, other=0)
        values = tl.trans(tl.where(is_seen[None, :], latents, tl.zeros_like(latents)))
    else:
        places = value.data + head * value.head_stride + page * value.stride + slots * SIZES[1]
        mask = is_seen[:, None] & (value_dims < SIZES[1])[None, :]
        values = tl.load(places[:, None] + value_dims[None, :], mask, other=0)
    return keys, values


@kernel
def attend(
    query,
    key,
    value,
    out,
    log_sums,
    query_starts,
    key_bounds,
    page_table,
    query_rows,
    key_rows,
    sinks,
    n_sequences,
    n_queries,
    n_positions,
    n_key_rows,
    n_table_stride,
    n_window,
    scale,
    soft_cap,
    CAUSAL: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    IS_EXACT: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DIMS: tl.constexpr,
    VALUE_DIMS: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """With `log_sums`, the grid's last axis may split the keys, and `out` has rows for each split.

    `key_bounds` holds lengths if paged, and else starts. No position reaches `n_positions`, and
    `key` has `n_key_rows` rows or pages. With no `value`, a key's first components are its value,
    and are read once for both uses; `DIMS` then covers only the rest.
    """
    # Later tiles of a causal sequence see more keys, so they start first.
    tile, key_head = tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(1).to(tl.int64)
    sequence, first, queries, tile = find_span(
        query_starts, n_sequences, n_queries, tile, GROUP, ROWS
    )
    if tile * ROWS >= queries * GROUP:
        return
    if page_table is None:
        first_key = load_within(key_bounds + sequence, True, 0, n_positions)
        keys = load_within(key_bounds + sequence + 1, True, first_key, n_positions) - first_key
    else:
        keys = load_within(key_bounds + sequence, True, 0, n_positions)

    pairs = tile_indices(tile, ROWS)
    is_row, query_heads = pairs < queries * GROUP, key_head * GROUP + pairs % GROUP
    rows = first + pairs // GROUP
    if query_rows is not None:
        rows = load_within(query_rows + rows, is_row, 0, n_queries - 1)
    dims, value_dims = tl.arange(0, DIMS), tl.arange(0, VALUE_DIMS)
    pointers = (query.data + rows * query.stride + query_heads * query.head_stride)[:, None]
    if value is None:
        dims += VALUE_SIZE
        is_latent = is_row[:, None] & (value_dims < VALUE_SIZE)[None, :]
        latent_q = tl.load(pointers + value_dims[None, :], is_latent, 0)
        latent_q, latent_factors = _scaled_queries(latent_q, scale, key.data.dtype.element_ty)
    q = tl.load(pointers + dims[None, :], is_row[:, None] & (dims < SIZE)[None, :], 0)
    if key.data.dtype.element_ty.is_int():
        q = rotate(q, SIZE)
    q, factors = _scaled_queries(q, scale, key.data.dtype.element_ty)

    # Positions within a sequence fit 32 bits, which halves the work of masking.
    own = (keys - queries + pairs // GROUP).to(tl.int32)[:, None]
    lowest = (keys - queries + tile * ROWS // GROUP).to(tl.int32)
    highest = (keys - queries + (tile * ROWS + ROWS - 1) // GROUP).to(tl.int32)
    earliest, stop = tl.full((), 0, tl.int32), keys.to(tl.int32)
    if n_window is not None:
        earliest = tl.maximum(lowest - n_window + 1, 0)
        stop = tl.minimum(stop, highest + n_window)
    if CAUSAL:
        stop = tl.minimum(stop, highest + 1)
    start, end = earliest // KEYS, (tl.maximum(stop, 0) + KEYS - 1) // KEYS
    if log_sums is not None:
        share = (tl.maximum(end - start, 0) + tl.num_programs(2) - 1) // tl.num_programs(2)
        start += tl.program_id(2) * share
        end = tl.minimum(end, start + share)
        rows += tl.program_id(2).to(tl.int64) * n_queries

    largest = tl.full((ROWS,), -1e30, tl.float32)
    sums = tl.full((ROWS,), 0, tl.float32)
    total = tl.full((ROWS, VALUE_DIMS), 0, tl.float32)
    if sinks is not None:  # Only the first split counts them.
        sink = tl.load(sinks + query_heads).to(tl.float32) * _LOG2_E
        sink -= tl.where(tl.program_id(2) == 0, 0.0, float("inf"))
        largest = tl.maximum(largest, sink)
        sums = tl.exp2(sink - largest) * _HALF_SCALE
    if value is None:  # Both parts of a score are scaled before they are added.
        own_factors, factors = factors, 1.0
    SIZES: tl.constexpr = (SIZE, VALUE_SIZE)
    for key_tile in range(start, end):
        positions = key_tile * KEYS + tl.arange(0, KEYS)
        is_key = positions < stop
        if page_table is None:
            places = first_key + positions
            if key_rows is not None:
                places = load_within(key_rows + places, is_key, 0, n_key_rows - 1)
            k, v = _load_keys(key, value, key_head, places, is_key, dims, value_dims, SIZES)
        else:
            table = page_table + sequence * n_table_stride
            k, v = _load_pages(
                key,
                value,
                key_head,
                table,
                n_key_rows,
                positions,
                earliest,
                stop,
                dims,
                value_dims,
                SIZES,
                PAGE,
            )
        scores = _product(q, k, tl.full((ROWS, KEYS), 0, tl.float32), True, PRECISION)
        if value is None:
            zeros = tl.full((ROWS, KEYS), 0, tl.float32)
            latent_scores = _product(latent_q, tl.trans(v), zeros, True, PRECISION)
            scores = scores * own_factors + latent_scores * latent_factors
        if soft_cap is None:
            scores *= factors * _LOG2_E
        else:
            scores = tanh(scores * (factors / soft_cap)) * (soft_cap * _LOG2_E)
        visible = is_key[None, :]
        if CAUSAL:
            visible &= positions[None, :] <= own
        if n_window is not None:
            visible &= tl.abs(own - positions[None, :]) < n_window
        scores = tl.where(visible, scores, -float("inf"))

        new_largest = tl.maximum(largest, tl.max(scores, 1))
        decay = tl.exp2(largest - new_largest)
        weights = tl.exp2(scores - new_largest[:, None]) * _HALF_SCALE
        sums = sums * decay + tl.sum(weights, 1)
        total = _product(weights, v, total * decay[:, None], IS_EXACT, PRECISION)
        largest = new_largest

    total /= tl.where(sums == 0, 1, sums)[:, None]
    if key.data.dtype.element_ty.is_int():
        total = rotate(total, VALUE_SIZE)
    pointers = out.data + rows * out.stride + query_heads * out.head_stride
    mask = is_row[:, None] & (value_dims < VALUE_SIZE)[None, :]
    put(pointers[:, None] + value_dims[None, :], total, mask)
    if log_sums is not None:
        places = rows * (tl.num_programs(1) * GROUP) + query_heads
        if tl.num_programs(2) > 1:
            tl.store(log_sums + places, largest + tl.log2(sums), is_row)


@kernel
def merge_splits(
    parts,
    log_sums,
    out,
    n_rows,
    n_splits,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
    DIMS: tl.constexpr,
):
    """Weigh each split's result by its share of the softmax. A row is one head of a query."""
    rows, splits = tile_indices(tl.program_id(0), ROWS), tl.arange(0, SPLITS).to(tl.int64)
    places = splits[None, :] * n_rows + rows[:, None]
    mask = (rows < n_rows)[:, None] & (splits < n_splits)[None, :]
    logs = tl.load(log_sums + places, mask, other=-float("inf"))
    shares = tl.exp2(logs - tl.maximum(tl.max(logs, 1, keep_dims=True), -1e30))
    dims = tl.arange(0, DIMS)
    pointers = parts + places[:, :, None] * SIZE + dims[None, None, :]
    values = tl.load(pointers, mask[:, :, None] & (dims < SIZE)[None, None, :], other=0)
    sums = tl.sum(shares, 1, keep_dims=True)
    total = tl.sum(values * shares[:, :, None], 1) / tl.where(sums == 0, 1, sums)
    pointers = out.data + rows // HEADS * out.stride + rows % HEADS * out.head_stride
    put(pointers[:, None] + dims[None, :], total, (rows < n_rows)[:, None] & (dims < SIZE)[None, :])


class _Keys(NamedTuple):
    """Keys and values, and how a sequence finds its own."""

    key: Tensor
    value: Tensor | None
    bounds: Tensor
    positions: int
    page_table: Tensor | None = None
    rows: Tensor | None = None
    sinks: Tensor | None = None


def declines(call: Attention) -> str | None:
    """Why these heads are too large, if so. A latent and the rest of its key count apart."""
    size = call.query.shape[2]
    if not isinstance(call, calls.PagedAttention):
        parts = [(call.key, size), (call.value, call.value.shape[2])]
    elif call.value_cache is None:
        parts = [(call.key_cache, max(call.value_size, size - call.value_size))]
    else:
        parts = [(call.key_cache, size), (call.value_cache, call.value_size)]
    for tensor, width in parts:
        if width > (most := _LARGEST_HEAD_BYTES // _tile_item_bytes(tensor)):
            return f"attends with heads of at most {most} values in {tensor.dtype}"
    return None


def _tile_item_bytes(tensor: Tensor) -> int:
    """Codes are widened to float32 as they load."""
    return tensor.element_size() if tensor.is_floating_point() else 4


def launch_paged(call: calls.PagedAttention, outs: Sequence[Tensor], target: Target) -> None:
    pages, _, _, page_size = call.key_cache.shape
    capacity = call.page_table.shape[1] * page_size if pages else 0
    keys = _Keys(
        call.key_cache,
        call.value_cache,
        call.context_lengths,
        capacity,
        call.page_table,
        sinks=call.sinks,
    )
    _attend(call.query, call.query_starts, None, keys, call.scoring, outs[0], target)


def launch_varlen(call: calls.VarlenAttention, outs: Sequence[Tensor], target: Target) -> None:
    keys = _Keys(call.key, call.value, call.key_starts, len(call.key), sinks=call.sinks)
    _attend(call.query, call.query_starts, None, keys, call.scoring, outs[0], target)


def launch_indexed(
    call: sparse_calls.IndexedAttention, outs: Sequence[Tensor], target: Target
) -> None:
    keys = _Keys(call.key, call.value, call.key_starts, len(call.key_rows), rows=call.key_rows)
    scoring = calls.Scoring(call.query.shape[2] ** -0.5, causal=False, window=None, soft_cap=None)
    _attend(call.query, call.query_starts, call.query_rows, keys, scoring, outs[0], target)


def _attend(
    query: Tensor,
    starts: Tensor,
    query_rows: Tensor | None,
    keys: _Keys,
    scoring: calls.Scoring,
    out: Tensor,
    target: Target,
) -> None:
    (queries, query_heads, size), value_size = query.shape, out.shape[2]
    sequences, key_heads, table = len(starts) - 1, keys.key.shape[1], keys.page_table
    group = query_heads // key_heads
    values, own_size = (keys.key, size - value_size) if keys.value is None else (keys.value, size)
    dims, value_dims = (max(power_of_two(each), 16) for each in (own_size, value_size))
    item_bytes = max(_tile_item_bytes(keys.key), _tile_item_bytes(values))
    is_short = queries * group <= 16 * sequences
    rows, key_tile, stages = _tile(is_short, max(dims, value_dims) * item_bytes, target)
    if max(dims, value_dims) > 256 and not target.has_matrix_units:
        rows = 8  # Its tiles lie in shared memory as float32.
    grid = queries * group // rows + sequences, key_heads
    splits = 1 if table is None else _splits(math.prod(grid), keys.positions, target)
    # Unused without a split, but then one kernel serves batches of every size.
    parts, log_sums = out, None if table is None else out.new_empty(0, dtype=torch.float32)
    if splits > 1:
        parts = out.new_empty((splits * queries, query_heads, value_size), dtype=torch.float32)
        log_sums = parts.new_empty(parts.shape[:2])
    attend(
        (*grid, splits),
        *(
            heads(query),
            heads(keys.key),
            None if keys.value is None else heads(values),
            heads(parts),
        ),
        *(log_sums, starts, keys.bounds, table, query_rows, keys.rows, keys.sinks),
        *(
            sequences,
            queries,
            keys.positions,
            len(keys.key),
            0 if table is None else table.stride(0),
        ),
        *(scoring.window, scoring.scale, scoring.soft_cap),
        CAUSAL=scoring.causal,
        GROUP=group,
        SIZE=size,
        VALUE_SIZE=value_size,
        PAGE=None if table is None else keys.key.shape[3],
        IS_EXACT=out.dtype not in (values.dtype, torch.bfloat16),
        ROWS=rows,
        KEYS=key_tile,
        DIMS=dims,
        VALUE_DIMS=value_dims,
        PRECISION=target.precision,
        num_warps=target.warps(128 if rows * value_dims <= 64 * 128 else 256),
        num_stages=stages,
    )
    if splits > 1:
        tile = target.row_tile(_MOST_SPLITS * value_dims)
        merge_splits(
            (tiles(queries * query_heads, tile.rows),),
            *(parts, log_sums, heads(out), queries * query_heads, splits),
            HEADS=query_heads,
            SIZE=value_size,
            ROWS=tile.rows,
            SPLITS=_MOST_SPLITS,
            DIMS=value_dims,
            num_warps=tile.warps,
        )


def _tile(is_short: bool, key_bytes: int, target: Target) -> tuple[int, int, int]:
    """A tile's rows and keys, and the stages of its pipeline."""
    if target.large_tiles:
        return 16 if is_short else 256, 256, 1
    room = min(target.shared_memory // 8, 1 << 14)  # For one tile of keys.
    keys = min(max(power_of_two(room // key_bytes + 1) // 2, 16), 64)
    rows = 16 if is_short else 64 if key_bytes <= 256 else 32 if key_bytes <= 512 else 16
    is_pipelined = keys * key_bytes <= room and target.can_pipeline_chained_dots(rows)
    return rows, keys, 2 if is_pipelined else 1


def _splits(programs: int, capacity: int, target: Target) -> int:
    """Lengths stay on the device, so this goes by the most keys that a sequence could have."""
    choice = target.settings.paged_attention
    wanted = min(2 * target.compute_units // programs, capacity // _FEWEST_SPLIT_KEYS, _MOST_SPLITS)
    return 1 if choice == "single-pass" else max(wanted, 2 if choice == "split" else 1)
