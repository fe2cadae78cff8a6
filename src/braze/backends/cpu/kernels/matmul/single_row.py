"""One row times a plain matrix, which is read once, in the order that it lies in memory.

Packing it would take longer than the product. Sums are made in the order of the core's, so a row
has the same bits alone as in a batch.
"""

from collections.abc import Callable

import torch

from braze.backends.cpu.kernels.matmul.floats import FloatScheme
from braze.backends.cpu.kernels.matmul.panels import chunk_steps
from braze.backends.cpu.language import (
    Array,
    Kernel,
    Lanes,
    Value,
    Var,
    constant,
    fma,
    minimum,
    transpose,
    where,
)

Finish = Callable[[Value, Value, Array], None]
"""Takes the first panel, the number of panels, and their sums side by side."""

_AHEAD_BYTES = 1024
# An [in, out] matrix is read this many rows at once, by runs of columns whose sums stay in L1.
_STREAMS = 8
_RUN_COLUMNS = 2048


def times_rows(
    k: Kernel, scheme: FloatScheme, row: Array, matrix: Array, outputs: Value, finish: Finish
) -> None:
    """For an [out, in] matrix. Each square of it is transposed in registers."""
    depth, chunk, width = matrix.size(1), chunk_steps(scheme), scheme.width
    sums, zero = k.scratch(torch.float32, width + k.lanes), constant(0, torch.float32, k.lanes)
    near = _AHEAD_BYTES // matrix.dtype.itemsize
    with k.stealing((outputs + width - 1) // width, constant(True, torch.bool)) as panel:
        start = panel * width
        with k.loop(start, minimum(start + width, outputs), k.lanes) as top:
            streams = [matrix.at(minimum(top + lane, outputs - 1)) for lane in range(k.lanes)]
            total = Var(zero)
            with k.loop(0, depth, chunk) as first:
                partial = Var(zero)
                for part in k.vectors(minimum(depth - first, chunk)):
                    i = part + first
                    ahead = i.start + near
                    ahead += where(ahead < depth, 0, k.lanes * matrix.strides[0] - depth)
                    for stream in streams:
                        stream.prefetch(ahead, level=2)
                    for lane, weights in enumerate(transpose([each[i] for each in streams])):
                        scalar = row[i.start + lane] if i.stop is None else row[i][lane]
                        partial.value = fma(scalar, weights, partial.value)
                total.value += partial.value
            sums[Lanes(top - start, k.lanes)] = total.value
        finish(panel, constant(1, torch.int64), sums)


def times_columns(
    k: Kernel, scheme: FloatScheme, row: Array, matrix: Array, outputs: Value, finish: Finish
) -> None:
    """For an [in, out] matrix."""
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
        finish(panel, end - panel, sums)


def _add_rows(k: Kernel, row: Array, matrix: Array, height: int, count: Value, sums: Array) -> None:
    scalars = [row[step].broadcast(k.lanes) for step in range(height)]
    streams = [matrix.at(step) for step in range(height)]
    for i in k.vectors(count):
        total = sums[Lanes(i.start, i.count)]
        for scalar, stream in zip(scalars, streams, strict=True):
            total = fma(scalar, stream[i], total)
        sums[Lanes(i.start, i.count)] = total
