"""Choosing each token's experts."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from braze.backends.base import expert_calls
from braze.backends.triton.kernels.common import load_tile, store_tile, tile_indices
from braze.backends.triton.kernels.maths import sigmoid
from braze.backends.triton.launch import kernel, matrix
from braze.backends.triton.target import Target, power_of_two, tiles

_TINY = tl.constexpr(torch.finfo(torch.float32).tiny)


@triton.jit
def _best(merits, is_free, experts):
    """Each row's largest free merit, and the first expert that has it."""
    largest = tl.max(tl.where(is_free, merits, -float("inf")), 1, keep_dims=True)
    is_best = is_free & (merits == largest)
    return largest, tl.min(tl.where(is_best, experts, experts.numel), 1, keep_dims=True)


@triton.jit
def _in_best_groups(
    merits, experts, SIZE: tl.constexpr, GROUPS: tl.constexpr, TOP: tl.constexpr, TWO: tl.constexpr
):
    groups = experts // SIZE
    group_merits = tl.full(merits.shape, 0, tl.float32)
    for group in range(GROUPS):
        merit, leader = _best(merits, groups == group, experts)
        if TWO:
            merit += _best(merits, (groups == group) & (experts != leader), experts)[0]
        group_merits = tl.where(groups == group, merit, group_merits)
    is_chosen = tl.full(merits.shape, 0, tl.int1)
    for _ in range(TOP):
        is_chosen |= (
            groups == _best(group_merits, (groups < GROUPS) & ~is_chosen, experts)[1] // SIZE
        )
    return is_chosen


@kernel
def route(
    logits,
    bias,
    expert_scales,
    weights_out,
    ids_out,
    n_tokens,
    scale,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    SIGMOID: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SLOTS: tl.constexpr,
):
    tokens, columns = tile_indices(tl.program_id(0), ROWS), tl.arange(0, COLUMNS)
    is_token, experts = (tokens < n_tokens)[:, None], columns[None, :]
    is_free = tl.broadcast_to(experts < EXPERTS, (ROWS, COLUMNS))
    scores = tl.where(
        is_free, load_tile(logits, tokens, columns, is_token & is_free), -float("inf")
    )
    if SIGMOID:
        scores = sigmoid(scores)
    else:
        scores = tl.exp(scores - tl.max(scores, 1, keep_dims=True))
        scores /= tl.sum(scores, 1, keep_dims=True)
    merits = scores
    if bias is not None:
        merits += tl.load(bias + experts, experts < EXPERTS, other=0).to(tl.float32)
    merits = tl.where(merits != merits, float("inf"), merits)  # Ids must be valid even so.
    if TOP_GROUPS < GROUPS:
        SIZE: tl.constexpr = EXPERTS // GROUPS
        TWO: tl.constexpr = bias is not None and SIZE > 1
        is_free = _in_best_groups(merits, experts, SIZE, GROUPS, TOP_GROUPS, TWO)

    slots = tl.arange(0, SLOTS)
    weights, ids = tl.full((ROWS, SLOTS), 0, tl.float32), tl.full((ROWS, SLOTS), 0, tl.int32)
    for slot in range(TOP_K):
        best = _best(merits, is_free, experts)[1]
        is_free &= experts != best
        score = tl.sum(tl.where(experts == best, scores, 0), 1, keep_dims=True)
        weights = tl.where(slots[None, :] == slot, score, weights)
        ids = tl.where(slots[None, :] == slot, best, ids)
    if RENORMALIZE:
        weights /= tl.maximum(tl.sum(weights, 1, keep_dims=True), _TINY)
    mask = is_token & (slots < TOP_K)[None, :]
    if expert_scales is not None:
        weights *= tl.load(expert_scales + ids, mask, other=0).to(tl.float32)
    store_tile(weights_out, tokens, slots, weights * scale, mask)
    store_tile(ids_out, tokens, slots, ids, mask)


def launch(call: expert_calls.Route, outs: Sequence[Tensor], target: Target) -> None:
    tokens, experts = call.logits.shape
    tile = target.row_tile(experts)
    rows = max(tile.rows // 8, 1)  # Each choice waits on the last, so a short tile ends sooner.
    route(
        (tiles(tokens, rows),),
        *(
            matrix(call.logits),
            call.bias,
            call.expert_scales,
            *map(matrix, outs),
            tokens,
            call.scale,
        ),
        EXPERTS=experts,
        TOP_K=call.top_k,
        GROUPS=call.groups,
        TOP_GROUPS=call.top_groups,
        SIGMOID=call.sigmoid,
        RENORMALIZE=call.renormalize,
        ROWS=rows,
        COLUMNS=tile.columns,
        SLOTS=power_of_two(call.top_k),
        num_warps=target.warps(rows * tile.columns // 8),
    )
