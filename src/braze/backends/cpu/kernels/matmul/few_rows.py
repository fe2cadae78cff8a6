"""Products with a plain matrix that is read once, in the order that it lies in memory.

For so few rows, packing it would take longer than the product. Sums are made in the order of the
core's, so a row has the same bits alone as in a batch.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from braze.backends.cpu.kernels.matmul.floats import FloatScheme
from braze.backends.cpu.kernels.matmul.panels import chunk_steps
from braze.backends.cpu.language import (
    Array,
    Kernel,
    Lanes,
    Value,
    Var,
    concat,
    constant,
    fma,
    minimum,
    transpose,
    where,
)
from braze.backends.cpu.language.values import as_value

Finish = Callable[..., object]
"""The kernel `epilogue`, as a subroutine."""

# Sums that wait for each other leave time for this many side by side.
_MOST_ROWS = 4
_AHEAD_BYTES = 1024
# An [in, out] matrix is read this many rows at once, by runs of columns whose sums stay in L1.
_STREAMS = 8
_RUN_COLUMNS = 2048


def try_multiply(
    k: Kernel,
    scheme: FloatScheme,
    rows: Array,
    row_count: Value,
    matrix: Array,
    outputs: Value,
    is_transposed: bool,
    finish: Finish,
) -> Value:
    """Take the product if it has few enough rows or outputs, and say whether it has.

    `rows` are staged, and may be only the first of `row_count`.
    """
    if is_transposed:
        with k.when(row_count == 1):
            _times_columns(k, scheme, rows.at(0), matrix, outputs, finish)
        return row_count == 1

    is_whole, is_swapped = rows.size(0) >= row_count, constant(False, torch.bool)
    rows = replace(rows, shape=(row_count, matrix.size(1)))
    matrix = replace(matrix, shape=(outputs, matrix.size(1)))
    if matrix.dtype == rows.dtype:  # Few outputs are the same product, with the sides swapped.
        is_swapped = outputs < row_count
        rows, matrix = _either(is_swapped, matrix, rows), _either(is_swapped, rows, matrix)
    is_taken = is_whole & (rows.size(0) <= _MOST_ROWS)
    with k.when(is_taken):
        _times_rows(k, scheme, rows, matrix, is_swapped, finish)
    return is_taken


def _either(condition: Value, first: Array, second: Array) -> Array:
    start = Array.dense(where(condition, first.address, second.address), first.dtype)
    shape = where(condition, first.size(0), second.size(0)), first.size(1)
    strides = where(condition, first.strides[0], second.strides[0]), 1
    return replace(start, shape=shape, strides=strides)


def _times_rows(
    k: Kernel, scheme: FloatScheme, rows: Array, matrix: Array, is_swapped: Value, finish: Finish
) -> None:
    """For an [out, in] matrix, a panel's outputs at a time."""
    count, outputs, width = rows.size(0), matrix.size(0), scheme.width
    inputs = [rows.at(minimum(row, count - 1)) for row in range(_MOST_ROWS)]
    sums = k.scratch(
        torch.float32, _MOST_ROWS * width + k.lanes
    )  # The epilogue reads whole vectors.
    woven = [n // _MOST_ROWS + n % _MOST_ROWS * k.lanes for n in range(_MOST_ROWS * k.lanes)]
    with k.stealing((outputs + width - 1) // width, constant(True, torch.bool)) as panel:
        start = panel * width
        size = minimum(outputs - start, width)
        with k.loop(0, size, k.lanes) as column:
            totals = _dot_products(k, inputs, matrix, start + column, chunk_steps(scheme))
            with k.when(is_swapped):
                sums[Lanes(column * _MOST_ROWS, len(woven))] = concat(totals).shuffle(woven)
            with k.when(~is_swapped):
                for row, total in enumerate(totals):
                    sums[Lanes(column + row * width, k.lanes)] = total
        with k.when(is_swapped):
            finish(sums.address, 0, _MOST_ROWS, start, size, 0, 1, 0)
        with k.when(~is_swapped):
            finish(sums.address, 0, width, 0, count, panel, 1, 0)


def _dot_products(
    k: Kernel, inputs: Sequence[Array], matrix: Array, top: Value, chunk: int
) -> list[Value]:
    """Each input times a vector of rows from `top` on, which are transposed a square at a time."""
    (outputs, depth), zero = matrix.shape, constant(0, torch.float32, k.lanes)
    streams = [matrix.at(minimum(top + lane, outputs - 1)) for lane in range(k.lanes)]
    totals = [Var(zero) for _ in inputs]
    with k.loop(0, depth, chunk) as first:
        partials = [Var(zero) for _ in inputs]
        for part in k.vectors(minimum(depth - first, chunk)):
            i = part + first
            ahead = as_value(i.start) + _AHEAD_BYTES // matrix.dtype.itemsize
            ahead += where(ahead < depth, 0, k.lanes * matrix.strides[0] - depth)
            for stream in streams:
                stream.prefetch(ahead, level=2)
            square = transpose([stream[i] for stream in streams])
            if i.stop is None:
                for lane, weights in enumerate(square):
                    for partial, row in zip(partials, inputs, strict=True):
                        partial.value = fma(row[i.start + lane], weights, partial.value)
                continue
            kept = k.scratch(torch.float32, k.lanes, k.lanes)
            for lane, weights in enumerate(square):
                kept[lane, Lanes(0, k.lanes)] = weights
            with k.loop(i.stop - i.start) as step:
                for partial, row in zip(partials, inputs, strict=True):
                    weights = kept[step, Lanes(0, k.lanes)]
                    partial.value = fma(row[i.start + step], weights, partial.value)
        for total, partial in zip(totals, partials, strict=True):
            total.value += partial.value
    return [total.value for total in totals]


def _times_columns(
    k: Kernel, scheme: FloatScheme, row: Array, matrix: Array, outputs: Value, finish: Finish
) -> None:
    """For one row and an [in, out] matrix."""
    depth, chunk, width = matrix.size(0), chunk_steps(scheme), scheme.width
    sums, partial = (k.scratch(torch.float32, _RUN_COLUMNS) for _ in range(2))
    panels = (outputs + width - 1) // width
    each = (panels - 1) // (_RUN_COLUMNS // width * k.threads) + 1
    runs = minimum(each * k.threads, panels)
    with k.stealing(runs, constant(True, torch.bool)) as run:
        panel, end = panels * run // runs, panels * (run + 1) // runs
        corner, count = (
            matrix.offset(0, panel * width),
            minimum(end * width, outputs) - panel * width,
        )
        with k.loop(0, count, k.lanes) as column:
            sums[Lanes(column, k.lanes)] = partial[Lanes(column, k.lanes)] = 0.0
        with k.loop(0, depth, chunk) as first:
            stop = minimum(first + chunk, depth)
            whole = stop - (stop - first) % _STREAMS
            for bounds, height in (((first, whole), _STREAMS), ((whole, stop), 1)):
                with k.loop(*bounds, height) as step:
                    _add_rows(k, row.offset(step), corner.offset(step), height, count, partial)
            with k.loop(0, count, k.lanes) as column:
                sums[Lanes(column, k.lanes)] += partial[Lanes(column, k.lanes)]
                partial[Lanes(column, k.lanes)] = 0.0
        finish(sums.address, width, 0, 0, 1, panel, end - panel, 0)


def _add_rows(k: Kernel, row: Array, matrix: Array, height: int, count: Value, sums: Array) -> None:
    scalars = [row[step].broadcast(k.lanes) for step in range(height)]
    streams = [matrix.at(step) for step in range(height)]
    for i in k.vectors(count):
        total = sums[Lanes(i.start, i.count)]
        for scalar, stream in zip(scalars, streams, strict=True):
            total = fma(scalar, stream[i], total)
        sums[Lanes(i.start, i.count)] = total
