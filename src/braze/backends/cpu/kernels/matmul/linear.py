"""The linear kernel: the core, with rows normalised as they are staged and an `expr` epilogue."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from braze import settings
from braze.backends.base import PackedWeight, calls
from braze.backends.cpu import tuning
from braze.backends.cpu.arguments import Workspace
from braze.backends.cpu.kernels.matmul import core, few_rows
from braze.backends.cpu.kernels.matmul.bfloat16 import Bfloat16Scheme
from braze.backends.cpu.kernels.matmul.epilogue import bind_epilogue
from braze.backends.cpu.kernels.matmul.floats import FloatScheme
from braze.backends.cpu.kernels.matmul.panels import Columns, MatrixPanels, PackedPanels, Panels
from braze.backends.cpu.kernels.matmul.scheme import Scheme
from braze.backends.cpu.kernels.matmul.staging import ColumnMap, stage
from braze.backends.cpu.kernels.matmul.weights import PanelWeight
from braze.backends.cpu.language import Array, Kernel, Value, minimum, where
from braze.backends.cpu.launch import kernel
from braze.backends.cpu.target import current_target
from braze.runtime.arithmetic import cdiv
from braze.runtime.processor import compute_units

_TRIAL_ROWS = (2, 4, 8, 16)
_TRIAL_COLUMNS = 1024
_PAGE = 4096
_STAGED_COLUMNS = 1024


def launch(call: calls.Linear, outs: Sequence[Tensor]) -> None:
    (rows, columns), threshold = outs[0].shape, settings.current().gemv_threshold
    scheme, halves = _scheme(call), 1 + call.gated
    panels = cdiv(columns * halves, scheme.width)
    if (strips := core.strips(scheme, rows, panels, halves, compute_units())) > 1:
        scheme = replace(scheme, strips=strips)
    if threshold is None and 1 < rows <= _TRIAL_ROWS[-1] and not _reads_in_place(call, scheme):
        kind = call.weight.format.name if isinstance(call.weight, PanelWeight) else "none"
        name = f"the matrix-vector threshold of {kind} on {current_target().name}"
        threshold = tuning.tuned(name, partial(_measure_threshold, call, scheme, outs[0]))
    _launch(call, scheme, outs[0], is_private=rows <= (1 if threshold is None else threshold))


def _measure_threshold(call: calls.Linear, scheme: Scheme, out: Tensor) -> int:
    """Try both paths on a corner of the call's own weights, which needs no other kernel."""
    threshold, columns = 1, min(out.shape[1], _TRIAL_COLUMNS)
    for rows in _TRIAL_ROWS:
        operands = tuple(each.new_ones(rows, columns) for each in call.operands)
        trial = replace(call, x=call.x.new_ones(rows, call.x.shape[1]), operands=operands)
        run = partial(_launch, trial, scheme, out.new_empty(rows, columns))
        if not tuning.fastest([partial(run, False), partial(run, True)]):
            break
        threshold = rows
    return threshold


def _source(weight: Tensor | PackedWeight) -> str:
    if not isinstance(weight, Tensor):
        return "packed"
    return "transposed" if weight.stride(1) != 1 and weight.shape[1] > 1 else "matrix"


def _scheme(call: calls.Linear) -> Scheme:
    weight, depth = call.weight, call.x.shape[1]
    if isinstance(weight, PanelWeight):
        scheme = weight.scheme
    else:
        scheme = FloatScheme(current_target(), depth, torch.float32)
    if _is_all_bfloat16(call, scheme):
        is_paired = _source(weight) == "matrix"
        return Bfloat16Scheme(scheme.target, depth, torch.bfloat16, is_paired)
    return scheme


def _reads_in_place(call: calls.Linear, scheme: Scheme) -> bool:
    """Whether staging would only copy the rows, and not pay for itself."""
    if not isinstance(call.weight, Tensor) or call.norm_gain is not None:
        return False
    assert isinstance(scheme, FloatScheme)
    if call.x.dtype != scheme.dtype or scheme.depth % scheme.step_multiple:
        return False
    # Rows whole pages apart compete for the same places in L1, and many columns repay a copy.
    is_crowded = call.x.stride(0) * call.x.itemsize % _PAGE == 0
    return len(call.x) <= 1 or not is_crowded or call.weight.shape[0] < _STAGED_COLUMNS


def _launch(call: calls.Linear, scheme: Scheme, out: Tensor, is_private: bool) -> None:
    weight, (rows, columns), halves = call.weight, out.shape, 1 + call.gated
    source, is_in_place = _source(weight), _reads_in_place(call, scheme)
    block_rows = 0 if is_in_place else core.block_rows(scheme, rows, columns * halves)
    staging = Workspace(scheme.row_step.dtype, (1, block_rows, scheme.row_size), is_private)
    finish = bind_epilogue(call, scheme, out)
    if isinstance(weight, Tensor):
        data, mapping, sliced = weight.T if source == "transposed" else weight, ColumnMap(), True
        scheme = replace(scheme, depth=0)  # The kernel reads it from `x`.
    else:
        assert isinstance(weight, PanelWeight)
        data, mapping, sliced = weight.data, weight.mapping, weight.sliced
        # The halves are in their panels already, so a gated layer needs no kernel of its own.
        columns, halves = columns * halves, 1
    linear(
        call.x,
        call.norm_gain,
        call.norm_eps,
        mapping,
        data,
        columns,
        staging,
        is_private,
        sliced,
        finish,
        target=scheme.target,
        scheme=scheme,
        source=source,
        halves=halves,
        # Tiles of codes and of bfloat16 lose about 5% without LLVM's passes on loops.
        quick=source != "packed" and type(scheme) is FloatScheme,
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
    outputs: Value,
    staging: Array,
    is_private: Value,
    is_sliced: Value,
    finish: Callable[..., object],
    *,
    scheme: Scheme,
    source: str,
    halves: int,
) -> None:
    """Hand `norm(x) @ weights` to `finish`, a block of rows at a time.

    Threads stage a block together and then wait for each other. With `is_private` (matrix-vector
    products), each stages the few rows for itself and goes straight on to stream its weights. If
    `staging` has no rows, those of `x` are multiplied where they lie.
    """
    columns = Columns(outputs, scheme.width, halves)
    private, is_staged = is_private != 0, staging.size(1) > 0
    block_rows = where(is_staged, staging.size(1), x.size(0))
    staged = staging.at(where(private, k.thread, 0))
    if source == "packed":
        staged = staged.view(staged.dtype, block_rows, scheme.row_size)
    else:
        assert isinstance(scheme, FloatScheme)
        row_stride = where(is_staged, staged.strides[0], x.strides[0])
        start = where(is_staged, staged.address, x.address)
        staged = Array.dense(start, staged.dtype, block_rows, row_stride)
        scheme = scheme.at_run_time(x.size(1), row_stride)

    with k.loop(0, x.size(0), block_rows) as base:
        with k.when(base > 0):
            k.barrier()
        count = minimum(x.size(0) - base, block_rows)
        with k.when(is_staged):
            first, stop = k.share(count)
            with k.loop(where(private, 0, first), where(private, count, stop)) as row:
                stage(k, scheme, mapping, x.at(base + row), norm_gain, norm_eps, staged.at(row))
            with k.when(~private):
                k.barrier()

        panels = columns.panels * scheme.strips
        if source != "packed" and type(scheme) is FloatScheme and halves == 1:
            operands = staged, x.size(0), data, outputs, source == "transposed"
            is_done = few_rows.try_multiply(k, scheme, *operands, finish)
            count = where(is_done, 0, count)
        with k.when(count > 0), core.pieces(k, scheme, count, panels, is_sliced != 0) as piece:
            panel, strip = piece.first_panel // scheme.strips, piece.first_panel % scheme.strips
            weights: Panels
            if source == "packed":
                weights = PackedPanels(scheme, data, first_column=strip * k.lanes)
            else:
                assert isinstance(scheme, FloatScheme)
                weights = MatrixPanels(k, scheme, data, columns, transposed=source == "transposed")

            def finish_tile(top: Value, bottom: Value, sums: Array) -> None:
                places = sums.at(0, top).address, *sums.strides[:2]
                row = base + piece.first_row + top
                finish(*places, row, bottom - top, panel, piece.panels, strip)

            rows = staged.offset(piece.first_row)
            core.multiply_tiles(
                k, scheme, rows, piece.rows, weights, panel, piece.panels, finish_tile
            )
