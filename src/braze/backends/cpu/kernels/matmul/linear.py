"""The linear kernel: the core, with rows normalised as they are staged and an `expr` epilogue."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from braze import expr, settings
from braze.backends.base import calls
from braze.backends.cpu import tuning
from braze.backends.cpu.arguments import Workspace
from braze.backends.cpu.kernels.matmul import core
from braze.backends.cpu.kernels.matmul.bfloat16 import Bfloat16Scheme
from braze.backends.cpu.kernels.matmul.floats import FloatScheme
from braze.backends.cpu.kernels.matmul.panels import Columns, MatrixPanels, PackedPanels, Panels
from braze.backends.cpu.kernels.matmul.scheme import Scheme
from braze.backends.cpu.kernels.matmul.staging import ColumnMap, stage
from braze.backends.cpu.kernels.matmul.weights import PanelWeight
from braze.backends.cpu.language import Array, Kernel, Lanes, Value, minimum, where
from braze.backends.cpu.language.values import as_value
from braze.backends.cpu.launch import kernel
from braze.backends.cpu.lowering import lower
from braze.backends.cpu.target import current_target
from braze.runtime.arithmetic import cdiv
from braze.runtime.processor import compute_units

_TRIAL_ROWS = (2, 4, 8, 16)
_TRIAL_COLUMNS = 1024


def launch(call: calls.Linear, outs: Sequence[Tensor]) -> None:
    rows, threshold = call.x.shape[0], settings.current().gemv_threshold
    if threshold is None and 1 < rows <= _TRIAL_ROWS[-1]:
        kind = call.weight.format.name if isinstance(call.weight, PanelWeight) else "none"
        name = f"the matrix-vector threshold of {kind} on {current_target().name}"
        threshold = tuning.tuned(name, partial(_measure_threshold, call, outs[0]))
    _launch(call, outs[0], is_private=rows <= (1 if threshold is None else threshold))


def _measure_threshold(call: calls.Linear, out: Tensor) -> int:
    """Try both paths on a corner of the call's own weights, which needs no other kernel."""
    threshold, columns = 1, min(out.shape[1], _TRIAL_COLUMNS)
    for rows in _TRIAL_ROWS:
        operands = tuple(each.new_ones(rows, columns) for each in call.operands)
        trial = replace(call, x=call.x.new_ones(rows, call.x.shape[1]), operands=operands)
        paths = [
            partial(_launch, trial, out.new_empty(rows, columns), each) for each in (False, True)
        ]
        if not tuning.fastest(paths):
            break
        threshold = rows
    return threshold


def _launch(call: calls.Linear, out: Tensor, is_private: bool) -> None:
    weight, (rows, depth) = call.weight, call.x.shape
    if isinstance(weight, Tensor):
        scheme: Scheme = FloatScheme(current_target(), depth, torch.float32)
        is_transposed = weight.stride(1) != 1 and depth > 1
        source, data = ("transposed", weight.T) if is_transposed else ("matrix", weight)
        mapping, sliced = ColumnMap(), True
    else:
        assert isinstance(weight, PanelWeight)
        scheme, source, data = weight.scheme, "packed", weight.data
        mapping, sliced = weight.mapping, weight.sliced

    if _is_all_bfloat16(call, scheme):
        scheme = Bfloat16Scheme(scheme.target, depth, torch.bfloat16, is_paired=source == "matrix")
    halves = 1 + call.gated
    panels = cdiv(out.shape[1] * halves, scheme.width)
    if (strips := core.strips(scheme, rows, panels, halves, compute_units())) > 1:
        scheme = replace(scheme, strips=strips)
    block_rows = core.block_rows(scheme, rows, out.shape[1] * halves)
    linear(
        call.x,
        call.norm_gain,
        call.norm_eps,
        mapping,
        data,
        call.operands,
        out,
        Workspace(scheme.row_step.dtype, (1, block_rows, scheme.row_size), per_thread=is_private),
        is_private,
        sliced,
        target=scheme.target,
        scheme=scheme,
        source=source,
        halves=halves,
        epilogue=call.epilogue,
    )


def _is_all_bfloat16(call: calls.Linear, scheme: Scheme) -> bool:
    """Whether the target's bfloat16 dot product can take the call without rounding anything."""
    if scheme.target.bfloat16_dot is None or not isinstance(scheme, FloatScheme):
        return False
    return call.norm_gain is None and call.x.dtype == call.weight.dtype == torch.bfloat16


@kernel
def linear(
    k: Kernel,
    x: Array,
    norm_gain: Array | None,
    norm_eps: Value,
    mapping: ColumnMap,
    data: Array,
    operands: tuple[Array, ...],
    out: Array,
    staging: Array,
    is_private: Value,
    is_sliced: Value,
    *,
    scheme: Scheme,
    source: str,
    halves: int,
    epilogue: expr.Expr,
) -> None:
    """`out = epilogue(norm(x) @ weights, *operands)`, a block of rows at a time.

    Threads stage a block together and then wait for each other. With `is_private` (matrix-vector
    products), each stages the few rows for itself and goes straight on to stream its weights.
    """
    columns = Columns(out.size(1), scheme.width, halves)
    private, block_rows = is_private != 0, staging.size(1)
    staged = staging.at(where(private, k.thread, 0)).view(
        staging.dtype, block_rows, scheme.row_size
    )

    with k.loop(0, out.size(0), block_rows) as base:
        with k.when(base > 0):
            k.barrier()
        count = minimum(out.size(0) - base, block_rows)
        first, stop = k.share(count)
        with k.loop(where(private, 0, first), where(private, count, stop)) as row:
            stage(k, scheme, mapping, x.at(base + row), norm_gain, norm_eps, staged.at(row))
        with k.when(~private):
            k.barrier()

        with core.pieces(k, scheme, count, columns.panels * scheme.strips, is_sliced != 0) as piece:
            first_panel, strip = (
                piece.first_panel // scheme.strips,
                piece.first_panel % scheme.strips,
            )
            weights: Panels = PackedPanels(scheme, data, first_column=strip * k.lanes)
            if source != "packed":
                assert isinstance(scheme, FloatScheme)
                weights = MatrixPanels(k, scheme, data, columns, transposed=source == "transposed")

            def finish(row: Value, panel: Value, sums: Array) -> None:
                row += base + piece.first_row
                start = panel * columns.per_panel + strip * k.lanes
                size = columns.per_panel if scheme.strips == 1 else k.lanes
                for first in range(0, columns.per_panel, size * scheme.strips):
                    i = Lanes(start + first, size)
                    _finish(k, columns, epilogue, operands, out, row, i, sums.offset(first))

            rows = staged.offset(piece.first_row)
            core.multiply(k, scheme, rows, piece.rows, weights, first_panel, piece.panels, finish)


def _finish(
    k: Kernel,
    columns: Columns,
    epilogue: expr.Expr,
    operands: Sequence[Array],
    out: Array,
    row: Value,
    outputs: Lanes,
    sums: Array,
) -> None:
    """Run the epilogue on one row's sums for some outputs of a panel, and store the result."""
    size, halves = outputs.count, range(columns.halves)
    is_whole = as_value(outputs.start) + size <= columns.count
    for condition, stop in ((is_whole, None), (~is_whole, columns.count)):
        with k.when(condition):
            i = Lanes(outputs.start, size, stop)
            products = [sums[Lanes(half * columns.per_panel, size)] for half in halves]
            out[row, i] = lower(epilogue, [*products, *(each[row, i] for each in operands)])
