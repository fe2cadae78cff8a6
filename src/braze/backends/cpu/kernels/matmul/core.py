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
from braze.backends.cpu.kernels.matmul.integers import IntegerScheme
from braze.backends.cpu.kernels.matmul.panels import Panels, Place, chunk_steps, stream_steps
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
from braze.backends.cpu.language.kernel import CACHE_LINE
from braze.runtime.arithmetic import cdiv
from braze.runtime.processor import compute_units

BLOCK_ROWS = 264
"""How many rows one pass over the weights can serve on any target."""

GROUP_COLUMNS = 128
"""Outputs are finished this many at a time, so that whole cache lines are written."""

FEW_ROWS = 24
"""Up to this many rows, reading the weights takes about as long as multiplying by them."""

# A piece of few rows is a single wide panel, or a single strip of one.
_FEW_GROUP_COLUMNS = 64
_PIECES_PER_THREAD = 8
# Each band reads the weights anew, so bands are few, and have this many tiles to use them on.
_BANDED_PIECES_PER_THREAD = 2
_BAND_TILES = 8
# Strips are a kernel of their own, with narrower tiles, so halving them must save this much.
_STRIP_COST = 1.15
_MANY_THREADS = 8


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
    most = pass_rows(scheme) - pass_rows(scheme) % scheme.tile_heights[0]
    if rows > most:  # Threads that have too few panels to share take a band of rows each.
        threads, panels = compute_units(), cdiv(columns, scheme.width)
        most *= min(max(_PIECES_PER_THREAD * threads // panels, 1), threads)
    if rows <= most:
        return max(rows, 1)
    size = math.ceil(rows / math.ceil(rows / most))
    return size + -size % scheme.tile_heights[0]


def strips(scheme: Scheme, rows: int, panels: int, halves: int, threads: int) -> int:
    """Into how many strips to divide each panel, when there are too few to occupy the threads.

    Many rows are divided into bands instead. A strip is at least a cache line wide, and holds
    matching parts of both `halves`.
    """
    if rows > FEW_ROWS or not isinstance(scheme, IntegerScheme) or threads < _MANY_THREADS:
        return 1
    most = scheme.width * 4 // CACHE_LINE // halves
    choices = [count for count in (1, 2, 4) if count == 1 or count <= most]
    return min(choices, key=lambda n: cdiv(panels * n, threads) / n * _STRIP_COST ** math.log2(n))


@contextmanager
def pieces(k: Kernel, scheme: Scheme, rows: Value, panels: Int, sliced: Value) -> Iterator[Piece]:
    """Loop over this thread's pieces of a product. See `Kernel.stealing` for `sliced`."""
    tallest, is_shared = scheme.tile_heights[0], k.threads > 1
    wanted = where(is_shared, _PIECES_PER_THREAD * k.threads, 1)
    widest = where(rows <= FEW_ROWS, cdiv(_FEW_GROUP_COLUMNS, scheme.width), group_panels(scheme))
    group = minimum(maximum(panels // wanted, 1), widest)
    groups = (panels + group - 1) // group
    # With too few panels to go round, the rows are divided into bands too. A thread's slice is
    # then mostly the rows that it staged.
    tiles = (rows + tallest - 1) // tallest
    passes = (tiles - 1) // (pass_rows(scheme) // tallest) + 1
    enough = where(is_shared, (_BANDED_PIECES_PER_THREAD * k.threads + groups - 1) // groups, 1)
    # On many cores, short bands are better than idle threads. Few rows have strips for that.
    most = where(rows <= FEW_ROWS, minimum(k.threads // groups, tiles), tiles)
    most = where(k.threads >= _MANY_THREADS, most, tiles // _BAND_TILES)
    bands = maximum(minimum(enough, most), passes)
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

    `finish(row, panel, sums)` receives each row's [width] sums for each panel. With many rows it is
    called between tiles, so that its stores reach memory while the next tile is multiplied.
    """

    def finish_tile(top: Value, bottom: Value, sums: Array) -> None:
        with k.loop(top, bottom) as row, k.loop(panel_count) as panel:
            finish(row, first_panel + panel, sums.at(panel, row))

    multiply_tiles(k, scheme, rows, row_count, weights, first_panel, panel_count, finish_tile)


def multiply_tiles(
    k: Kernel,
    scheme: Scheme,
    rows: Array,
    row_count: Value,
    weights: Panels,
    first_panel: Value,
    panel_count: Value,
    finish: Callable[[Value, Value, Array], None],
) -> None:
    """`multiply`, where `finish(top, bottom, sums)` gets a run of rows of [panels, rows, width]."""
    sums = k.scratch(torch.float32, group_panels(scheme), pass_rows(scheme) + 1, scheme.width)

    def clear(panel: Value, top: Int) -> None:
        """Sums start at zero just before their tile, so that they are still in L1 for it."""
        with k.loop(top, minimum(row_count, top + scheme.tile_heights[0])) as row:
            sums[panel, row, Lanes(0, scheme.width)] = 0.0

    # Many rows stay in L2 while a chunk of every panel passes. A few rows stay in L1 anyway, so
    # for them each panel is read to its end, and the weights are read in unbroken streams.
    are_few = row_count <= FEW_ROWS
    chunk = where(are_few, stream_steps(scheme), chunk_steps(scheme))
    panel_number, step = Var(0), Var(0)
    with k.repeat(lambda: panel_number.value < panel_count):
        number, first = panel_number.value, step.value
        ends_panel, ends_group = first + chunk >= scheme.steps, number == panel_count - 1
        # The chunk after the last is the first of the next group.
        moves_across = where(are_few, ends_panel, ends_panel | ~ends_group)
        panel_number.value = where(moves_across, number + 1, where(are_few, number, 0))
        restarts = ends_panel & (are_few | ends_group)
        step.value = where(restarts, 0, where(moves_across, first, first + chunk))

        place, steps = Place(first_panel + number, first), minimum(scheme.steps - first, chunk)
        later = Place(first_panel + panel_number.value, step.value)
        if scheme.adds_each_step:  # A stream keeps its lead, even through a short last chunk.
            later = Place(
                where(are_few, place.panel, later.panel), where(are_few, first + chunk, later.step)
            )
        current = weights.chunk(*place, steps)
        ahead = weights.prefetcher(k, place, later, maximum(row_count, 1))

        def after_tile(top: Value, bottom: Value) -> None:
            with k.when(first == 0):
                clear(number, bottom)
            with k.when(ends_panel & ends_group & (~are_few | (bottom == row_count))):
                finish(where(are_few, 0, top), bottom, sums)

        with k.when(first == 0):
            clear(number, 0)
        operands = rows.at, partial(sums.at, number), current, first, steps, ahead
        accumulate(k, scheme, row_count, *operands, after_tile, weights.used_columns(place.panel))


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
    used_columns: Value | None = None,
) -> None:
    """For each `n < count`, add staged `row_at(n)` times `chunk` to `sums_at(n)`, by tiles.

    `chunk` holds `steps` steps from `first` on. Sums from `used_columns` on may be left out.
    """
    dtype, size = scheme.row_step
    tiles = [(height, count >= height, scheme, chunk) for height in scheme.tile_heights]
    is_worth_it = count > FEW_ROWS
    if scheme.widened is not scheme:
        wide = _scratch_chunk(k, scheme.widened)
        scheme.widen(k, chunk, where(is_worth_it, steps, 0), wide)
        tiles[0] = scheme.tile_heights[0], is_worth_it, scheme.widened, wide
    if used_columns is not None:
        tallest, is_allowed, form, panel = tiles[0]
        tiles[:0] = [
            (tallest, is_allowed & (used_columns <= len(each.vectors) * k.lanes), each, panel)
            for each in form.narrowed
        ]

    done = Var(0)
    with scheme.widened.enabled(k, is_worth_it), k.repeat(lambda: done.value < count):
        top = done.value
        for height, is_allowed, form, panel in tiles:
            with k.when(is_allowed & (done.value == top) & (top + height <= count)):
                numbers = [top + row for row in range(height)]
                rows = [row_at(n).view(dtype, scheme.steps, size).offset(first) for n in numbers]
                form.multiply(k, rows, panel, steps, [sums_at(n) for n in numbers], ahead)
                done.value += height
        after_tile(top, done.value)


def _scratch_chunk(k: Kernel, scheme: Scheme) -> Panel:
    steps = chunk_steps(scheme)
    return Panel(tuple(k.scratch(plane.dtype, steps, plane.size) for plane in scheme.planes))
