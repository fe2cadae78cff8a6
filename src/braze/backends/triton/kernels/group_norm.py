"""GroupNorm over spans of rows: moments of tiles, then of groups, then the result.

Deviations are taken from each tile's own mean, so a large mean costs the variance no accuracy.
"""

from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor

from braze.backends.base import sparse_calls
from braze.backends.triton.kernels.common import (
    find_span,
    load_tile,
    load_within,
    store_tile,
    tile_indices,
)
from braze.backends.triton.launch import kernel, matrix
from braze.backends.triton.target import Target, tiles

_MERGED = tl.constexpr(1024)


@kernel
def tile_moments(
    x,
    starts,
    moments,
    n_spans,
    n_rows,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """`moments` [tiles, WIDTH, 2] gets each channel's mean, and its sum of squared deviations."""
    _, first, length, tile = find_span(starts, n_spans, n_rows, tl.program_id(0), 1, ROWS)
    places, columns = tile_indices(tile, ROWS), tile_indices(tl.program_id(1), COLUMNS)
    mask = (places < length)[:, None] & (columns < WIDTH)[None, :]
    values = load_tile(x, first + places, columns, mask)
    means = tl.sum(values, 0) / tl.maximum(tl.minimum(length - tile * ROWS, ROWS), 1)
    deviations = tl.where(mask, values - means[None, :], 0)
    pointers = moments + (tl.program_id(0).to(tl.int64) * WIDTH + columns) * 2
    tl.store(pointers, means, columns < WIDTH)
    tl.store(pointers + 1, tl.sum(deviations * deviations, 0), columns < WIDTH)


@kernel
def group_moments(
    starts, moments, out, n_rows, eps, WIDTH: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr
):
    """`out` [spans, groups, 2] gets each group's mean, and its inverse deviation."""
    span, group = tl.program_id(0).to(tl.int64), tl.program_id(1)
    first = load_within(starts + span, True, 0, n_rows)
    length = load_within(starts + span + 1, True, first, n_rows) - first
    count = (length + ROWS - 1) // ROWS * SIZE
    moments += ((first // ROWS + span) * WIDTH + group * SIZE) * 2
    seen = tl.full((), 0, tl.float32)
    mean, squares = seen, seen
    for piece in range((count + _MERGED - 1) // _MERGED):
        places = tile_indices(piece, _MERGED)
        pointers = moments + (places // SIZE * WIDTH + places % SIZE) * 2
        weights = tl.maximum(tl.minimum(length - places // SIZE * ROWS, ROWS), 0).to(tl.float32)
        means = tl.load(pointers, places < count, other=0)
        total = seen + tl.sum(weights)
        shift = tl.sum(weights * (means - mean)) / total
        mean += shift
        spread = tl.load(pointers + 1, places < count, 0) + weights * (means - mean) * (
            means - mean
        )
        squares += seen * shift * shift + tl.sum(spread)
        seen = total
    out += (span * (WIDTH // SIZE) + group) * 2
    tl.store(out, mean)
    tl.store(out + 1, tl.rsqrt(squares / seen + eps))


@kernel
def normalise_groups(
    x,
    starts,
    moments,
    gain,
    bias,
    out,
    n_spans,
    n_rows,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    span, first, length, tile = find_span(starts, n_spans, n_rows, tl.program_id(0), 1, ROWS)
    places, columns = tile_indices(tile, ROWS), tile_indices(tl.program_id(1), COLUMNS)
    is_column = columns < WIDTH
    mask = (places < length)[:, None] & is_column[None, :]
    pointers = moments + (span * (WIDTH // SIZE) + columns // SIZE) * 2
    values = load_tile(x, first + places, columns, mask) - tl.load(pointers, is_column)[None, :]
    values *= tl.load(pointers + 1, is_column)[None, :]
    if gain is not None:
        values *= tl.load(gain + columns, is_column).to(tl.float32)[None, :]
    if bias is not None:
        values += tl.load(bias + columns, is_column).to(tl.float32)[None, :]
    store_tile(out, first + places, columns, values, mask)


def launch(call: sparse_calls.GroupNorm, outs: Sequence[Tensor], target: Target) -> None:
    (rows, width), spans = call.x.shape, len(call.starts) - 1
    tile = target.row_tile(width, 128 if target.large_tiles else 32)
    grid = rows // tile.rows + spans, tiles(width, tile.columns)
    of_tiles = call.x.new_empty((grid[0], width, 2), dtype=torch.float32)
    of_groups = of_tiles.new_empty((spans, call.groups, 2))
    shared = {"WIDTH": width, "ROWS": tile.rows, "num_warps": tile.warps}
    x, size = matrix(call.x), width // call.groups
    tile_moments(grid, x, call.starts, of_tiles, spans, rows, COLUMNS=tile.columns, **shared)
    group_moments(
        (spans, call.groups), call.starts, of_tiles, of_groups, rows, call.eps, SIZE=size, **shared
    )
    normalise_groups(
        grid,
        *(x, call.starts, of_groups, call.gain, call.bias, matrix(outs[0]), spans, rows),
        SIZE=size,
        COLUMNS=tile.columns,
        **shared,
    )
