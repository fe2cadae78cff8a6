"""The matmul core: staged rows times panels of weights, in pieces that stay in cache.

A kernel stages its rows with `Scheme.stage_row`, from wherever they are; picks the `Panels`; and
says in `finish` what becomes of the sums.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch

from braze.backends.cpu.kernels.matmul.floats import FloatScheme
from braze.backends.cpu.kernels.matmul.panels import Panels, Place, chunk_steps
from braze.backends.cpu.kernels.matmul.prefetch import Prefetcher
from braze.backends.cpu.kernels.matmul.scheme import Panel, Scheme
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
from braze.runtime.arithmetic import cdiv
from braze.runtime.processor import compute_units

BLOCK_ROWS = 264
"""How many rows one pass over the weights can serve on any target: whole tiles of 4 or of 6."""

GROUP_COLUMNS = 128
"""Outputs are finished this many at a time, so that whole cache lines are written."""

_FEW_TILES = 4
_PIECES_PER_THREAD = 8
# Each band reads the weights anew, so bands are few, and have this many tiles to use them on.
_BANDED_PIECES_PER_THREAD = 2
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


def pass_rows(scheme: Scheme) -> int:
    """The most rows that one call of `multiply` takes.

    Float weights may have to be packed for each pass, and cores with AVX-512 have the L2 for more.
    """
    return BLOCK_ROWS * (2 if isinstance(scheme, FloatScheme) and scheme.target.lanes > 8 else 1)


def block_rows(scheme: Scheme, rows: int, columns: int) -> int:
    """How many rows to stage at a time: the fewest equal blocks, of whole tiles, that cover all."""
    most = pass_rows(scheme)
    if rows > most:  # Threads that have too few panels to share take a band of rows each.
        threads, panels = compute_units(), cdiv(columns, scheme.width)
        most *= min(max(_PIECES_PER_THREAD * threads // panels, 1), threads)
    if rows <= most:
        return max(rows, 1)
    size = math.ceil(rows / math.ceil(rows / most))
    return size + -size % scheme.tile_heights[0]


@contextmanager
def pieces(k: Kernel, scheme: Scheme, rows: Value, panels: Int, sliced: Value) -> Iterator[Piece]:
    """Loop over this thread's pieces of a product. See `Kernel.stealing` for `sliced`."""
    tallest, is_shared = scheme.tile_heights[0], k.threads > 1
    wanted = where(is_shared, _PIECES_PER_THREAD * k.threads, 1)
    group = minimum(maximum(panels // wanted, 1), group_panels(scheme))
    groups = (panels + group - 1) // group
    # With too few panels to go round, the rows are divided into bands too. A thread's slice is
    # then mostly the rows that it staged.
    tiles, passes = (rows + tallest - 1) // tallest, (rows - 1) // pass_rows(scheme) + 1
    enough = where(is_shared, (_BANDED_PIECES_PER_THREAD * k.threads + groups - 1) // groups, 1)
    bands = maximum(minimum(enough, tiles // _BAND_TILES), passes)
    with k.stealing(groups * bands, sliced) as index:
        band, first = index // groups, index % groups * group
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
) -> None:
    """Multiply up to `pass_rows` staged rows by a group of panels.

    `finish(row, panel, sums)` receives each row's [width] sums for each panel. It is called between
    tiles, so that its stores reach memory while the next tile is multiplied.
    """
    sums = k.scratch(torch.float32, group_panels(scheme), pass_rows(scheme) + 1, scheme.width)
    with k.loop(panel_count) as panel, k.loop(row_count) as row:
        sums[panel, row, Lanes(0, scheme.width)] = 0.0

    # Many rows stay in L2 while a chunk of every panel passes. A few rows stay in L1 anyway, so
    # for them each panel is read to its end, and the weights are read in unbroken streams.
    chunk = chunk_steps(scheme)
    chunks = max(cdiv(scheme.steps, chunk), 1)
    count = panel_count * chunks

    def locate(number: Value) -> Place:
        """The chunk after the last is the first of the next group."""
        by_panel = _are_few(scheme, row_count) | (number == count)
        panel = where(by_panel, number // chunks, number % panel_count)
        step = where(by_panel, number % chunks, number // panel_count) * chunk
        return Place(first_panel + panel, step)

    with k.loop(count) as number:
        place = locate(number)
        steps = minimum(scheme.steps - place.step, chunk)
        current = weights.chunk(*place, steps)
        ahead = weights.prefetcher(k, place, locate(number + 1), maximum(row_count, 1))

        def after_tile(top: Value, bottom: Value) -> None:
            with k.when(number == count - 1):
                with k.loop(top, bottom) as row, k.loop(panel_count) as panel:
                    finish(row, first_panel + panel, sums.at(panel, row))

        sums_at = partial(sums.at, place.panel - first_panel)
        accumulate(
            k, scheme, row_count, rows.at, sums_at, current, place.step, steps, ahead, after_tile
        )


def accumulate(
    k: Kernel,
    scheme: Scheme,
    count: Value,
    row_at: Callable[[Value], Array],
    sums_at: Callable[[Value], Array],
    chunk: Panel,
    first: Int,
    steps: Int,
    ahead: Prefetcher,
    after_tile: Callable[[Value, Value], None] = lambda _top, _bottom: None,
) -> None:
    """For each `n < count`, add staged `row_at(n)` times `chunk` to `sums_at(n)`, by tiles.

    `chunk` holds `steps` steps from `first` on.
    """
    dtype, size = scheme.row_step
    tiles = [(height, count >= height, scheme, chunk) for height in scheme.tile_heights]
    if scheme.widened != scheme:
        wide, is_worth_it = _scratch_chunk(k, scheme.widened), ~_are_few(scheme, count)
        scheme.widen(k, chunk, where(is_worth_it, steps, 0), wide)
        tiles[0] = scheme.tile_heights[0], is_worth_it, scheme.widened, wide

    done = Var(0)
    with k.repeat(lambda: done.value < count):
        top = done.value
        for height, is_allowed, form, panel in tiles:
            with k.when(is_allowed & (done.value == top) & (top + height <= count)):
                numbers = [top + row for row in range(height)]
                rows = [row_at(n).view(dtype, scheme.steps, size).offset(first) for n in numbers]
                form.multiply(k, rows, panel, steps, [sums_at(n) for n in numbers], ahead)
                done.value += height
        after_tile(top, done.value)


def _are_few(scheme: Scheme, rows: Value) -> Value:
    """Whether reading the weights takes about as long as multiplying these rows by them."""
    return rows <= _FEW_TILES * scheme.tile_heights[0]


def _scratch_chunk(k: Kernel, scheme: Scheme) -> Panel:
    steps = chunk_steps(scheme)
    return Panel(tuple(k.scratch(plane.dtype, steps, plane.size) for plane in scheme.planes))
