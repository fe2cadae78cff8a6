"""Mixtures of experts: group the (token, expert) pairs, multiply twice, and sum for each token.

Pair `p` is slot `p % slots` of token `p // slots`, where the shared experts take the last slots.
No shape depends on the routing, and sums run in slot order, so results repeat exactly.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from braze import expr
from braze.backends.base import PackedWeight, expert_calls
from braze.backends.reference.weights import RowMajorWeight
from braze.backends.triton.kernels import matmul
from braze.backends.triton.kernels.common import (
    find_span,
    load_tile,
    store_tile,
    tile_indices,
)
from braze.backends.triton.kernels.lowering import device_function
from braze.backends.triton.kernels.matmul import SHORT_ROWS, accumulate, finish, weight_rows
from braze.backends.triton.kernels.quantized import staged
from braze.backends.triton.launch import heads, kernel, matrix, optional_matrix
from braze.backends.triton.target import Target, tiles

_SCAN = tl.constexpr(1024)


class Ids(NamedTuple):
    """[tokens, top_k] ids of experts, and the id of the first expert that the call holds."""

    data: Tensor
    stride: int
    first: int


@triton.jit
def _experts_of(ids, pairs, mask, TOP_K: tl.constexpr, SLOTS: tl.constexpr, EXPERTS: tl.constexpr):
    """A pair that another rank serves gets `EXPERTS`, and so sorts last."""
    slots, routed = pairs % SLOTS, EXPERTS - (SLOTS - TOP_K)
    places = pairs // SLOTS * ids.stride + slots
    chosen = tl.load(ids.data + places, mask & (slots < TOP_K), other=0).to(tl.int64) - ids.first
    chosen = tl.where((chosen >= 0) & (chosen < routed), chosen, EXPERTS)
    return tl.where(slots < TOP_K, chosen, routed + slots - TOP_K)


@kernel
def group_pairs(
    ids, order, starts, n_pairs, TOP_K: tl.constexpr, SLOTS: tl.constexpr, EXPERTS: tl.constexpr
):
    """A counting sort in one launch, for few pairs: each expert's program reads them all."""
    expert = tl.program_id(0)
    place = tl.full((), 0, tl.int32)
    for tile in range(tl.cdiv(n_pairs, _SCAN)):
        pairs = tile_indices(tile, _SCAN)
        experts = _experts_of(ids, pairs, pairs < n_pairs, TOP_K, SLOTS, EXPERTS)
        place += tl.sum(((pairs < n_pairs) & (experts < expert)).to(tl.int32))
    tl.store(starts + expert, place)
    for tile in range(tl.cdiv(n_pairs, _SCAN)):
        pairs = tile_indices(tile, _SCAN)
        experts = _experts_of(ids, pairs, pairs < n_pairs, TOP_K, SLOTS, EXPERTS)
        is_mine = (pairs < n_pairs) & (experts == expert)
        tl.store(order + place + tl.cumsum(is_mine.to(tl.int32), 0) - 1, pairs, is_mine)
        place += tl.sum(is_mine.to(tl.int32))


@kernel
def expert_product(
    x,
    weights,
    bias,
    ids,
    order,
    starts,
    out,
    n_pairs,
    width,
    expert_rows,
    half,
    EPILOGUE: tl.constexpr,
    PAIRS_A_ROW: tl.constexpr,
    TOP_K: tl.constexpr,
    SLOTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """With no `order`, each pair is a tile of its own."""
    if order is None:
        pairs = tile_indices(tl.program_id(0), 1)
        is_pair = pairs < n_pairs
        expert = _experts_of(ids, pairs, is_pair, TOP_K, SLOTS, EXPERTS)
        if tl.max(expert) == EXPERTS:
            return
    else:
        expert, first, length, tile = find_span(starts, EXPERTS, n_pairs, tl.program_id(0), 1, ROWS)
        if tile * ROWS >= length:
            return
        places = tile_indices(tile, ROWS)
        is_pair = places < length
        pairs = tl.load(order + first + places, is_pair, other=0)
    columns, is_column = weight_rows(tl.program_id(1), width, half, COLUMNS)
    total = tl.full((ROWS, COLUMNS), 0, tl.float32)
    if bias is not None:
        unpadded = weight_rows(tl.program_id(1), width, None if half is None else width, COLUMNS)[0]
        pointers = bias.data + expert * bias.stride + unpadded
        total += tl.load(pointers, is_column, other=0).to(tl.float32)[None, :]
    columns += expert * expert_rows
    sources = pairs // PAIRS_A_ROW
    total = accumulate(
        total, x, sources, is_pair, weights, 0, columns, is_column, DEPTH, STEP, PRECISION
    )
    finish(total, out, (), pairs, is_pair, tl.program_id(1), width, half, EPILOGUE)


@kernel
def head_product(
    x,
    weights,
    out,
    n_tokens,
    width,
    head_rows,
    HEADS: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """`x` has a row for each head of each token."""
    tokens, head = tile_indices(tl.program_id(0), ROWS), tl.program_id(2).to(tl.int64)
    columns, is_column = weight_rows(tl.program_id(1), width, None, COLUMNS)
    is_token, sources, rows = tokens < n_tokens, tokens * HEADS + head, head * head_rows + columns
    total = tl.full((ROWS, COLUMNS), 0, tl.float32)
    total = accumulate(
        total, x, sources, is_token, weights, 0, rows, is_column, DEPTH, STEP, PRECISION
    )
    mask = is_token[:, None] & is_column[None, :]
    store_tile(out, tokens, head * out.head_stride + columns, total, mask)


@kernel
def sum_experts(
    results,
    ids,
    weights,
    residual,
    out,
    n_tokens,
    width,
    TOP_K: tl.constexpr,
    SLOTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    tokens, columns = tile_indices(tl.program_id(0), ROWS), tile_indices(tl.program_id(1), COLUMNS)
    is_token = tokens < n_tokens
    mask = is_token[:, None] & (columns < width)[None, :]
    total = tl.full((ROWS, COLUMNS), 0, tl.float32)
    if residual is not None:
        total = load_tile(residual, tokens, columns, mask)
    for slot in range(SLOTS):
        pairs = tokens * SLOTS + slot
        is_served = is_token & (_experts_of(ids, pairs, is_token, TOP_K, SLOTS, EXPERTS) < EXPERTS)
        pointers = weights.data + tokens * weights.stride + slot
        shares = tl.load(pointers, is_served & (slot < TOP_K), other=0).to(tl.float32)
        result = load_tile(results, pairs, columns, mask & is_served[:, None])
        total += result * tl.where(slot < TOP_K, shares, 1)[:, None]
    store_tile(out, tokens, columns, total, mask)


def launch(call: expert_calls.Moe, outs: Sequence[Tensor], target: Target) -> None:
    (tokens, top_k), hidden = call.ids.shape, call.x.shape[1]
    slots = top_k + call.shared
    pairs, counts = tokens * slots, {"TOP_K": top_k, "SLOTS": slots, "EXPERTS": call.experts}
    height, order, starts = _plan(call, pairs, counts, target)

    def multiply(x: Tensor, weight: PackedWeight, epilogue: expr.Expr, out: Tensor) -> Tensor:
        """Only the first product is gated. It alone reads tokens, and normalises them."""
        assert isinstance(weight, RowMajorWeight)
        x = staged(x, weight, call.norm_gain if weight.gated else None, call.norm_eps, target)
        weights, halves, width = matmul.weights_of(weight), 1 + weight.gated, out.shape[1]
        bias = optional_matrix(call.gate_up_bias if weight.gated else call.down_bias)
        tile = matmul.tile_for(height, halves * width, x, weights, target)
        down = pairs if order is None else pairs // tile.rows + call.experts
        expert_product(
            (down, tiles(halves * width, tile.columns)),
            *(matrix(x), weights, bias, _ids(call), order, starts, matrix(out), pairs, width),
            weight.out_features // halves // call.experts,
            weight.out_features // 2 if weight.gated else None,
            EPILOGUE=device_function(epilogue, halves),
            PAIRS_A_ROW=slots if weight.gated else 1,
            **counts | tile.constants,
        )
        return out

    inner = call.x.new_empty((pairs, call.down.in_features), dtype=torch.float32)
    results = call.x.new_empty((pairs, hidden), dtype=torch.float32)
    if pairs:
        multiply(
            multiply(call.x, call.gate_up, call.gate, inner), call.down, expr.Input(0), results
        )
    tile = target.row_tile(hidden, 1 << 10)
    sum_experts(
        (tiles(tokens, tile.rows), tiles(hidden, tile.columns)),
        *(matrix(results), _ids(call), matrix(call.weights), optional_matrix(call.residual)),
        *(matrix(outs[0]), tokens, hidden),
        **tile.constants,
        **counts,
    )


def launch_heads(call: expert_calls.HeadLinear, outs: Sequence[Tensor], target: Target) -> None:
    (tokens, count, width), weight = outs[0].shape, call.weight
    assert isinstance(weight, RowMajorWeight)
    x, weights = staged(call.x.flatten(0, 1), weight, None, 0.0, target), matmul.weights_of(weight)
    tile = matmul.tile_for(
        matmul.tile_height(tokens, target), weight.out_features, x, weights, target
    )
    head_product(
        (tiles(tokens, tile.rows), tiles(width, tile.columns), count),
        *(matrix(x), weights, heads(outs[0]), tokens, width, weight.out_features // count),
        HEADS=count,
        **tile.constants,
    )


def _ids(call: expert_calls.Moe) -> Ids:
    return Ids(call.ids, call.ids.stride(0), call.first_expert)


def _plan(
    call: expert_calls.Moe, pairs: int, counts: dict[str, int], target: Target
) -> tuple[int, Tensor | None, Tensor | None]:
    """The height of a tile, the pairs in order of expert, and where each expert's start."""
    ids, experts = call.ids, call.experts
    if not pairs:
        return 1, None, None
    if len(ids) > target.settings.moe_static_max_tokens:
        numbers = torch.arange(experts + 1, device=ids.device)
        routed = experts - call.shared
        shared = numbers[routed:experts].expand(len(ids), -1)
        local = ids - call.first_expert
        local = local.masked_fill((local < 0) | (local >= routed), experts)
        ranked, order = torch.cat((local, shared), 1).flatten().sort(stable=True)
        return 2 * SHORT_ROWS, order, torch.searchsorted(ranked, numbers)
    if matmul.takes_vector_kernel(len(ids), target):
        return 1, None, None
    order, starts = (ids.new_empty(size, dtype=torch.int64) for size in (pairs, experts + 1))
    group_pairs((experts + 1,), _ids(call), order, starts, pairs, **counts)
    return SHORT_ROWS, order, starts
