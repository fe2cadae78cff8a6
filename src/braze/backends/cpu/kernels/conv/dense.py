"""Convolution as `weight [out, depth] @ patches [depth, pixels]`, in the matmul core's tiles.

The weights are the side that is broadcast, so they are read where they lie, and neither they nor
the images change layout. Patches are copied out a chunk of a panel at a time, into cache.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from braze.backends.base import conv_calls
from braze.backends.cpu.kernels.conv.epilogue import Block, bind_epilogue
from braze.backends.cpu.kernels.conv.products import (
    STRETCH,
    ByteProducts,
    Chunk,
    Codes,
    FloatProducts,
    Sums,
)
from braze.backends.cpu.kernels.conv.windows import Windows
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
from braze.backends.cpu.launch import kernel
from braze.backends.cpu.target import current_target

# A band's partial sums stay in L2. One that is too short does not repay copying its patches.
_MOST_BAND_TILES = 176
_LEAST_BAND_TILES = 4
_PIECES_PER_THREAD = 6
_LINE, _PAGE = CACHE_LINE // 4, 4096 // 4
_WAYS = 8


def launch(call: conv_calls.Convolution, outs: Sequence[Tensor]) -> None:
    given = call.weight
    weight = given if isinstance(given, Tensor) else Codes(given.words, given.scales, given.totals)
    finish = bind_epilogue(call, outs[0], _MOST_BAND_TILES * current_target().tile_rows)
    sizes = outs[0].shape[1] // call.groups, call.groups
    convolution(call.x, weight, *sizes, call.rows, call.columns, finish)


@kernel
def convolution(
    k: Kernel,
    x: Array,
    weight: Array | Codes,
    outputs: Value,
    groups: Value,
    rows: Any,
    columns: Any,
    finish: Callable[..., None],
) -> None:
    """A piece of work is a panel of one image's pixels, by a band of one group's outputs."""
    products = FloatProducts(k, weight) if isinstance(weight, Array) else ByteProducts(k, weight)
    windows, height, size = (
        Windows(k, x, rows, columns, 0.0),
        k.target.tile_rows,
        products.chunk_size,
    )
    sums = k.scratch(torch.float32, _MOST_BAND_TILES * height, products.width)

    inputs, taps = x.size(1) // groups, rows.taps * columns.taps
    depth, vectors, tiles = inputs * taps, _cdiv(windows.pixels, k.lanes), _cdiv(outputs, height)
    panels = _cdiv(vectors, k.target.tile_vectors)
    all_panels = x.size(0) * groups * panels
    # Each band copies the patches anew, so there are only enough to occupy the threads.
    bands = minimum(_cdiv(_PIECES_PER_THREAD * k.threads, all_panels), k.threads)
    bands = maximum(minimum(bands, tiles // _LEAST_BAND_TILES), _cdiv(tiles, _MOST_BAND_TILES))

    with k.stealing(all_panels * bands, k.threads > 0) as index:
        band, panel = index // all_panels, index % panels
        image, group = index % all_panels // (groups * panels), index // panels % groups
        first = group * outputs + tiles * band // bands * height
        stop = group * outputs + minimum(tiles * (band + 1) // bands * height, outputs)
        # Panels are as equal as can be, since a narrow tile is slow.
        pixel = vectors * panel // panels * k.lanes
        length = minimum(vectors * (panel + 1) // panels * k.lanes, windows.pixels) - pixel
        channels = x.at(image).offset(group * inputs)

        with k.loop(0, depth, size) as step:
            chunk = Chunk(step, minimum(depth - step, size))
            is_last = step + size >= depth
            with k.loop(0, length, k.lanes) as start:
                copy = partial(_copy_chunk, k, windows, channels, pixel + start, chunk)
                products.stage(chunk, start, copy)

            # Meanwhile, fetch the inputs of the next chunk, or else of the next panel's first.
            later = where(is_last, 0, step + size)
            upcoming = channels.offset(later // taps, 0, windows.place(pixel + is_last * length))
            stretches = _cdiv(chunk.length, STRETCH * products.values_per_step)
            count = _cdiv(minimum(depth - later, size), taps)
            pace = _cdiv(count, _cdiv(stop - first, height) * stretches)
            fetch = _prefetcher(k, upcoming, count, pace, products.width)

            with k.loop(first, stop, height) as top:
                bottom = minimum(top + height, stop)
                own = sums.offset(where(depth > size, top - first, 0))
                tile = [minimum(top + row, stop - 1) for row in range(height)]
                for wide in range(1, k.target.tile_vectors + 1):
                    with k.when(_cdiv(length, k.lanes) == wide):
                        _add(k, products.multiply(chunk, tile, wide, fetch), own, step == 0)
                with k.when(is_last):
                    place = image, first, stop, top, bottom, pixel, length
                    finish(*Block(*place, own.address, own.size(1)))


def _cdiv(a: Value, b: Int) -> Value:
    """`cdiv` relies on rounding down, and a kernel's division rounds toward zero."""
    return (a + b - 1) // b


def _copy_chunk(
    k: Kernel, windows: Windows, channels: Array, pixel: Value, chunk: Chunk, patches: Array
) -> None:
    """Channels that lie whole pages apart compete for a cache's ways, so few are read at a time."""
    taps = windows.rows.taps * windows.columns.taps
    competes = (channels.strides[0] % _PAGE == 0) & (taps > 1)
    size = where(competes, _WAYS * taps, chunk.length)
    with k.loop(0, chunk.length, size) as start:
        part = Chunk(chunk.first + start, minimum(chunk.length - start, size))
        _copy_patches(k, windows, channels, pixel, part, patches.offset(start))


def _copy_patches(
    k: Kernel, windows: Windows, channels: Array, pixel: Value, chunk: Chunk, patches: Array
) -> None:
    """Fill a vector of each row of `patches`, with one tap of every channel at a time."""
    height, width, i = windows.rows.taps, windows.columns.taps, Lanes(0, k.lanes)
    taps = height * width
    corner = chunk.first // taps, chunk.first % taps // width, chunk.first % width
    with windows.runs(pixel) as run:
        channel, tap_row, tap_column = map(Var, corner)
        with k.loop(minimum(taps, chunk.length)) as start:
            for read in windows.readers(run, tap_row.value, tap_column.value):
                source = Var(channel.value)
                with k.loop(start, chunk.length, taps) as step:
                    values = read(channels.at(source.value))
                    patches[step, i] = where(run.lanes | run.is_first, values, patches[step, i])
                    source.value += 1
            ends_row = tap_column.value + 1 == width
            ends_channel = ends_row & (tap_row.value + 1 == height)
            tap_column.value = where(ends_row, 0, tap_column.value + 1)
            tap_row.value = where(ends_channel, 0, tap_row.value + ends_row)
            channel.value += ends_channel


def _prefetcher(
    k: Kernel, channels: Array, count: Value, pace: Value, width: int
) -> Callable[[], None]:
    """What fetches `width` values of each of `count` channels, `pace` of them a call."""
    done = Var(0)

    def fetch() -> None:
        stop = minimum(done.value + pace, count)
        with k.loop(done.value, stop) as channel:
            for offset in range(0, width + 1, _LINE):
                channels.prefetch(channel, 0, offset, level=2)
        done.value = stop

    return fetch


def _add(k: Kernel, tile: Sums, sums: Array, is_first: Value) -> None:
    for adds in (False, True):
        with k.when(is_first != adds):
            for row, values in enumerate(tile):
                for vector, value in enumerate(values):
                    i = Lanes(vector * k.lanes, k.lanes)
                    sums[row, i] = value + sums[row, i] if adds else value
