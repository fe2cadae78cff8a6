"""Low-rank adapters, each row with its own: shrink it by A, then expand it by B."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from braze.backends.base.lora_calls import LoraUpdate
from braze.backends.triton.kernels.common import load_tile, load_within, put, tile_indices
from braze.backends.triton.launch import kernel, matrix
from braze.backends.triton.target import Target, tiles

_RANKS, _COLUMNS = 16, 256


@triton.jit
def _span(row, ids, spans, n_spans, n_stacked, n_ranks):
    """The first row of this row's adapter in A and B, and its rank."""
    span = spans.data + load_within(ids + row, True, 0, n_spans - 1) * spans.stride
    first = load_within(span, True, 0, n_stacked)
    return first, load_within(span + 1, True, 0, tl.minimum(n_stacked - first, n_ranks))


@kernel
def lora_shrink(
    x,
    gain,
    eps,
    a,
    shrunk,
    ids,
    spans,
    n_spans,
    n_stacked,
    n_ranks,
    DEPTH: tl.constexpr,
    RANKS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    row, places = tl.program_id(0).to(tl.int64), tile_indices(tl.program_id(1), RANKS)
    first, rank = _span(row, ids, spans, n_spans, n_stacked, n_ranks)
    sums, squares = tl.full((RANKS, COLUMNS), 0, tl.float32), tl.full((COLUMNS,), 0, tl.float32)
    for start in range(0, DEPTH, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        values = tl.load(x.data + row * x.stride + columns, columns < DEPTH, other=0).to(tl.float32)
        if gain is not None:
            squares += values * values
            values *= tl.load(gain + columns, columns < DEPTH, other=0).to(tl.float32)
        mask = (places < rank)[:, None] & (columns < DEPTH)[None, :]
        sums += load_tile(a, first + places, columns, mask) * values[None, :]
    totals = tl.sum(sums, 1)
    if gain is not None:
        totals *= tl.rsqrt(tl.sum(squares) / DEPTH + eps)
    tl.store(shrunk + row * n_ranks + places, totals, places < rank)


@kernel
def lora_expand(
    shrunk,
    b,
    bias,
    out,
    ids,
    spans,
    n_spans,
    n_stacked,
    n_ranks,
    WIDTH: tl.constexpr,
    RANKS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    row, columns = tl.program_id(0).to(tl.int64), tile_indices(tl.program_id(1), COLUMNS)
    first, rank = _span(row, ids, spans, n_spans, n_stacked, n_ranks)
    total, start = tl.full((COLUMNS,), 0, tl.float32), tl.full((), 0, tl.int64)
    while start < rank:
        places = start + tl.arange(0, RANKS)
        values = tl.load(shrunk + row * n_ranks + places, places < rank, other=0)
        mask = (places < rank)[:, None] & (columns < WIDTH)[None, :]
        total += tl.sum(load_tile(b, first + places, columns, mask) * values[:, None], 0)
        start += RANKS
    total *= tl.where(rank > 0, 1.0, -1.0)  # Without an adapter, -0.0.
    if bias is not None:
        total += tl.load(bias + columns, columns < WIDTH, other=0).to(tl.float32)
    put(out.data + row * out.stride + columns, total, columns < WIDTH)


def launch(call: LoraUpdate, outs: Sequence[Tensor], target: Target) -> None:
    (rows, depth), width, ranks = call.x.shape, call.b.shape[1], call.max_rank
    shrunk = call.x.new_empty((rows, ranks), dtype=torch.float32)
    adapters = call.ids, matrix(call.spans), len(call.spans), len(call.a), ranks
    tile = {"RANKS": _RANKS, "COLUMNS": _COLUMNS}
    lora_shrink(
        (rows, tiles(ranks, _RANKS)),
        *(matrix(call.x), call.norm_gain, call.norm_eps, matrix(call.a), shrunk, *adapters),
        DEPTH=depth,
        **tile,
    )
    lora_expand(
        (rows, tiles(width, _COLUMNS)),
        *(shrunk, matrix(call.b), call.bias, matrix(outs[0]), *adapters),
        WIDTH=width,
        **tile,
    )
