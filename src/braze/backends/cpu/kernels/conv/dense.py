"""Convolution as `weight [out, depth] @ patches [depth, pixels]`, in the matmul core's tiles.

The weights are the side that is broadcast, so they are read where they lie, and neither they nor
the images change layout. Patches are copied out a chunk of a panel at a time, into cache.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from braze import expr
from braze.backends.base import conv_calls
from braze.backends.cpu.kernels.conv.epilogue import Epilogue, canonical
from braze.backends.cpu.kernels.conv.windows import Windows
from braze.backends.cpu.kernels.outer_product import Tile
from braze.backends.cpu.language import Array, Kernel, Lanes, Value, Var, maximum, minimum, where
from braze.backends.cpu.language.kernel import CACHE_LINE
from braze.backends.cpu.launch import kernel

_CHUNK = 512
_BAND_TILES = 176
_LEAST_BAND_TILES = 4
_PIECES_PER_THREAD = 6


def launch(call: conv_calls.Convolution, outs: Sequence[Tensor]) -> None:
    arguments = call.x, call.weight, call.groups, call.rows, call.columns, call.operands, outs[0]
    convolution(*arguments, epilogue=canonical(call.epilogue))


@kernel
def convolution(
    k: Kernel,
    x: Array,
    weight: Array,
    groups: Value,
    rows: Any,
    columns: Any,
    operands: tuple[Array | Value, ...],
    out: Array,
    *,
    epilogue: expr.Let,
) -> None:
    """A piece of work is a panel of one image's pixels, by a band of one group's outputs."""
    height, widest = k.target.tile_rows, k.target.tile_vectors
    width, depth, outputs = widest * k.lanes, weight.size(1), out.size(1) // groups
    windows = Windows(k, x, rows, columns, 0.0)
    finish = Epilogue(k, epilogue, operands, out, _BAND_TILES * height)
    patches = k.scratch(torch.float32, _CHUNK, width)
    sums = k.scratch(torch.float32, _BAND_TILES * height, width)

    vectors, tiles = _cdiv(windows.pixels, k.lanes), _cdiv(outputs, height)
    panels = _cdiv(vectors, widest)
    all_panels = out.size(0) * groups * panels
    # Each band copies the patches anew, so there are only enough to occupy the threads.
    bands = minimum(_cdiv(_PIECES_PER_THREAD * k.threads, all_panels), k.threads)
    bands = maximum(minimum(bands, tiles // _LEAST_BAND_TILES), _cdiv(tiles, _BAND_TILES))

    with k.stealing(all_panels * bands, k.threads > 0) as index:
        band, panel = index // all_panels, index % panels
        image, group = index % all_panels // (groups * panels), index // panels % groups
        first = group * outputs + tiles * band // bands * height
        stop = group * outputs + minimum(tiles * (band + 1) // bands * height, outputs)
        # Panels are as equal as can be, since a narrow tile is slow.
        pixel = vectors * panel // panels * k.lanes
        length = minimum(vectors * (panel + 1) // panels * k.lanes, windows.pixels) - pixel
        channels = x.at(image).offset(group * (x.size(1) // groups))
        finish.begin(image, first, stop - first)

        with k.loop(0, depth, _CHUNK) as step:
            steps = minimum(depth - step, _CHUNK)
            is_last = step + steps == depth
            with k.loop(0, length, k.lanes) as start:
                part = patches.offset(0, start)
                _copy_patches(k, windows, rows, columns, channels, pixel + start, step, steps, part)

            with k.loop(first, stop, height) as top:
                bottom = minimum(top + height, stop)
                own = sums.offset(where(depth > _CHUNK, top - first, 0))
                with k.when(is_last), k.loop(top, bottom) as channel:
                    for offset in range(0, width + 1, CACHE_LINE // 4):
                        finish.prefetch(channel, pixel + offset)
                places = [minimum(top + row, stop - 1) for row in range(height)]
                filters = [weight.at(place).offset(step) for place in places]
                for count in range(1, widest + 1):
                    with k.when(_cdiv(length, k.lanes) == count):
                        ahead = height * weight.strides[0]
                        _multiply(k, filters, ahead, patches, count, steps, own, step > 0)
                with k.when(is_last), k.loop(top, bottom) as channel:
                    finish.store(channel, own.at(channel - top), pixel, length)


def _cdiv(a: Value, b: Value | int) -> Value:
    return (a + b - 1) // b


def _copy_patches(
    k: Kernel,
    windows: Windows,
    rows: Any,
    columns: Any,
    channels: Array,
    pixel: Value,
    first: Value,
    steps: Value,
    patches: Array,
) -> None:
    """Fill one vector of each of `steps` rows of `patches`, a tap of every channel at a time."""
    taps, i = rows.taps * columns.taps, Lanes(0, k.lanes)
    corner = first // taps, first % taps // columns.taps, first % columns.taps
    with windows.runs(pixel) as run:
        channel, tap_row, tap_column = map(Var, corner)
        with k.loop(minimum(taps, steps)) as start:
            for read in windows.readers(run, tap_row.value, tap_column.value):
                source = Var(channel.value)
                with k.loop(start, steps, taps) as step:
                    values = read(channels.at(source.value))
                    patches[step, i] = where(run.lanes | run.is_first, values, patches[step, i])
                    source.value += 1
            ends_row = tap_column.value + 1 == columns.taps
            ends_channel = ends_row & (tap_row.value + 1 == rows.taps)
            tap_column.value = where(ends_row, 0, tap_column.value + 1)
            tap_row.value = where(ends_channel, 0, tap_row.value + ends_row)
            channel.value += ends_channel


def _multiply(
    k: Kernel,
    filters: Sequence[Array],
    ahead: Value,
    patches: Array,
    vectors: int,
    steps: Value,
    sums: Array,
    adds: Value,
) -> None:
    tile, line = Tile(k, len(filters), vectors), CACHE_LINE // filters[0].dtype.itemsize
    columns = [Lanes(n * k.lanes, k.lanes) for n in range(vectors)]
    with k.loop(0, steps, line) as first:
        for each in filters:
            each.prefetch(first + ahead)
        with k.loop(first, minimum(first + line, steps)) as step:
            tile.add([each[step] for each in filters], [patches[step, i] for i in columns])
    for condition in (True, False):
        with k.when(adds == condition):
            for row in range(len(filters)):
                for vector, i in enumerate(columns):
                    total = tile[row, vector]
                    sums[row, i] = total + sums[row, i] if condition else total
