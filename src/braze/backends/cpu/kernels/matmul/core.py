"""The matmul core: staged rows times panels of weights, in pieces that stay in cache.

A kernel stages its rows with `Scheme.stage_row`, from wherever they are; picks the `Panels`; and
says in `finish` what becomes of the sums.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from braze.backends.cpu.kernels.matmul.panels import Panels, chunk_steps
from braze.backends.cpu.kernels.matmul.scheme import Panel, Prefetcher, Scheme
from braze.backends.cpu.language import (
    Array,
    Int,
    Kernel,
    Lanes,
    Value,
    Var,
    maximum,
    minimum,
    where,
)

BLOCK_ROWS = 258
"""The most rows that one pass over the weights serves."""

GROUP_COLUMNS = 128
"""Outputs are finished this many at a time, so that whole cache lines are written."""

# How far a single tile prefetches in each plane, in bytes, to cover the latency of memory.
_STREAM_AHEAD = 512
_MOST_SHARES = 128
_PIECES_PER_THREAD = 8
# Each band reads the weights anew, so it should have this many tiles to use them on.
_BAND_TILES = 8


class Piece(NamedTuple):
    """A run of staged rows, and a run of panels to multiply them by."""

    first_row: Value
    rows: Value
    first_panel: Value
    panels: Value


def group_panels(scheme: Scheme) -> int:
    """The most panels that one call of `multiply` takes."""
    return max(GROUP_COLUMNS // scheme.width, 1)


def block_rows(scheme: Scheme, rows: int) -> int:
    """The size of the fewest equal blocks, of whole tiles, that cover `rows`."""
    if rows <= BLOCK_ROWS:
        return max(rows, 1)
    size = math.ceil(rows / math.ceil(rows / BLOCK_ROWS))
    return min(size + -size % scheme.tile_heights[0], BLOCK_ROWS)


@contextmanager
def pieces(k: Kernel, scheme: Scheme, rows: Value, panels: Int, sliced: Value) -> Iterator[Piece]:
    """Loop over this thread's pieces of a product. See `Kernel.stealing` for `sliced`."""
    wanted, tallest = _PIECES_PER_THREAD * k.threads, scheme.tile_heights[0]
    group = minimum(maximum(panels // wanted, 1), group_panels(scheme))
    groups = (panels + group - 1) // group
    # With too few panels to go round, the rows are divided into bands too.
    tiles = (rows + tallest - 1) // tallest
    bands = maximum(minimum(wanted // maximum(groups, 1), tiles // _BAND_TILES), 1)
    with k.stealing(groups * bands, sliced) as index:
        band, first = index % bands, index // bands * group
        top = tiles * band // bands * tallest
        bottom = minimum(tiles * (band + 1) // bands * tallest, rows)
        yield Piece(top, bottom - top, first, minimum(panels - first, group))


def multiply(
    k: Kernel,
    scheme: Scheme,
    rows: Array,
    row_count: Value,
    weights: Panels,
    first_panel: Value,
    panel_count: Value,
    finish: Callable[[Value, Value, Array], None],
    expect: Callable[[Value, Value], None] | None = None,
) -> None:
    """Multiply up to `BLOCK_ROWS` staged rows by a group of panels.

    `finish(row, panel, sums)` receives each row's [width] sums for each panel.
    `expect(row, panel)` comes a while earlier, to prefetch what `finish` will touch.
    """
    sums = k.scratch(torch.float32, group_panels(scheme), BLOCK_ROWS + 1, scheme.width)
    with k.loop(panel_count) as panel, k.loop(row_count) as row:
        sums[panel, row, Lanes(0, scheme.width)] = 0.0

    # Many rows stay in L2 while a chunk of every panel passes. A few rows stay in L1 anyway, so
    # for them each panel is read to its end, and the weights are read in unbroken streams.
    chunk = chunk_steps(scheme)
    chunks = -(-scheme.steps // chunk)
    is_stream = row_count <= 4 * scheme.tile_heights[0]
    with k.loop(panel_count * chunks) as piece:
        panel = where(is_stream, piece // max(chunks, 1), piece % panel_count)
        first = where(is_stream, piece % max(chunks, 1), piece // panel_count) * chunk
        steps = minimum(scheme.steps - first, chunk)
        current = weights.chunk(first_panel + panel, first, steps)
        skip = where(is_stream, steps, scheme.steps)

        def sums_at(row: Value) -> Array:
            if expect is not None:
                expect(row, first_panel + panel)
            return sums.at(panel, row)

        accumulate(k, scheme, row_count, rows.at, sums_at, current, first, steps, skip)

    with k.loop(row_count) as row, k.loop(panel_count) as panel:
        finish(row, first_panel + panel, sums.at(panel, row))


def accumulate(
    k: Kernel,
    scheme: Scheme,
    count: Value,
    row_at: Callable[[Value], Array],
    sums_at: Callable[[Value], Array],
    chunk: Panel,
    first: Int,
    steps: Int,
    next_chunk: Int,
) -> None:
    """For each `n < count`, add staged `row_at(n)` times `chunk` to `sums_at(n)`, by tiles.

    `chunk` holds `steps` steps from `first` on. The next to be used lies `next_chunk` steps after
    it, and each full tile prefetches its share of that, so memory is busy all the while.
    """
    dtype, size = scheme.row_step
    tallest = scheme.tile_heights[0]
    tiles = minimum(maximum((count + tallest - 1) // tallest, 1), _MOST_SHARES)
    lead = where(tiles > 1, next_chunk, -(-_STREAM_AHEAD // scheme.planes[0].nbytes))
    ahead = Prefetcher(chunk, lead, tiles)

    done = Var(0)
    for height in scheme.tile_heights:
        with k.repeat(lambda height=height: done.value + height <= count):  # type: ignore[misc]
            numbers = [done.value + row for row in range(height)]
            rows = [row_at(n).view(dtype, scheme.steps, size).offset(first) for n in numbers]
            scheme.multiply(k, rows, chunk, steps, [sums_at(n) for n in numbers], ahead)
            done.value += height
