"""The linear kernel: the core, with rows normalised as they are staged and an `expr` epilogue."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from braze import expr
from braze.backends.base import calls
from braze.backends.cpu.arguments import Workspace
from braze.backends.cpu.kernels.matmul import core
from braze.backends.cpu.kernels.matmul.floats import FloatScheme
from braze.backends.cpu.kernels.matmul.panels import Columns, MatrixPanels, PackedPanels, Panels
from braze.backends.cpu.kernels.matmul.scheme import Reader, Scheme
from braze.backends.cpu.kernels.matmul.weights import PanelWeight, scheme_for
from braze.backends.cpu.kernels.norm import inverse_rms
from braze.backends.cpu.language import Array, Kernel, Lanes, Value, Var, maximum, minimum, where
from braze.backends.cpu.launch import kernel
from braze.backends.cpu.lowering import lower
from braze.backends.cpu.target import current_target
from braze.runtime.processor import compute_units


class Inputs(NamedTuple):
    """The rows to multiply, and what to scale them by on the way in."""

    x: Array
    norm_gain: Array | None
    norm_eps: Value
    balance: Array | None

    def reader(self, k: Kernel, row: Value, depth: int) -> Reader:
        x = self.x.at(row)
        factors = [each for each in (self.norm_gain, self.balance) if each is not None]
        scale = (
            None if self.norm_gain is None else inverse_rms(k, depth, x.__getitem__, self.norm_eps)
        )

        def read(i: Lanes) -> Value:
            values = x[i] if scale is None else x[i] * scale
            for factor in factors:
                values *= factor[i]
            return values

        return read


def launch(call: calls.Linear, outs: Sequence[Tensor], few_rows: int) -> None:
    """Up to `few_rows` rows take the matrix-vector path."""
    weight, (rows, depth) = call.weight, call.x.shape
    if isinstance(weight, PanelWeight):
        scheme, source, data = weight.scheme, "packed", weight.data
        balance, sliced = weight.balance, weight.sliced
    else:
        assert isinstance(weight, Tensor)
        scheme = scheme_for(current_target(), "none", depth, torch.float32)
        is_transposed = weight.stride(1) != 1 and depth > 1
        source, data = ("transposed", weight.T) if is_transposed else ("matrix", weight)
        balance, sliced = None, False

    passes = -(-rows // core.BLOCK_ROWS) or 1
    block_rows = min(-(-rows // passes) + scheme.tile_heights[0] - 1, core.BLOCK_ROWS)
    block_rows = rows if passes == 1 else block_rows - block_rows % scheme.tile_heights[0]
    is_private = rows <= min(few_rows, core.BLOCK_ROWS)
    copies = compute_units() if is_private else 1
    linear(
        Inputs(call.x, call.norm_gain, call.norm_eps, balance),  # type: ignore[arg-type]
        data,
        call.operands,
        outs[0],
        Workspace(scheme.row_step.dtype, (copies, block_rows or 1, scheme.row_size)),
        is_private,
        sliced,
        target=scheme.target,
        scheme=scheme,
        source=source,
        halves=1 + call.gated,
        epilogue=call.epilogue,
    )


@kernel
def linear(
    k: Kernel,
    inputs: Inputs,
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
    """`out = epilogue(inputs @ weights, *operands)`, a block of rows at a time.

    Threads stage a block together and then wait for each other. With `is_private` (matrix-vector
    products), each stages the few rows for itself and goes straight on to stream its weights.
    """
    columns = Columns(out.size(1), scheme.width, halves)
    weights: Panels = PackedPanels(scheme, data)
    if source != "packed":
        assert isinstance(scheme, FloatScheme)
        weights = MatrixPanels(k, scheme, data, columns, transposed=source == "transposed")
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
            scheme.stage_row(k, inputs.reader(k, base + row, scheme.depth), staged.at(row))
        with k.when(~private):
            k.barrier()

        for first_row, rows, first_panel, panels in _pieces(k, scheme, columns, count, is_sliced):

            def finish(
                row: Value, panel: Value, sums: Array, top: Value = base + first_row
            ) -> None:
                _finish(k, columns, epilogue, operands, out, top + row, panel, sums)

            core.multiply(
                k, scheme, staged.offset(first_row), rows, weights, first_panel, panels, finish
            )


def _pieces(k, scheme, columns, count, is_sliced):
    """This thread's work: runs of rows, each with a group of panels."""
    group, tallest = core.group_panels(scheme), scheme.tile_heights[0]
    panels = columns.panels
    groups = (panels + group - 1) // group
    # With too few columns to go round, rows are divided too.
    tiles = (count + tallest - 1) // tallest
    bands = minimum(maximum(tiles // 4, 1), (4 * k.threads + groups - 1) // maximum(groups, 1))
    sliced = is_sliced != 0
    own_first, own_stop = k.share(panels)
    by_slice = sliced & (bands == 1)
    index = Var(own_first)
    band, first, stop = Var(0), Var(0), Var(0)

    def advance():
        with k.when(by_slice):
            first.value = index.value
            stop.value = minimum(index.value + group, own_stop)
            index.value += group
        with k.when(~by_slice):
            ticket = k.ticket()
            band.value = ticket % bands
            first.value = ticket // bands * group
            stop.value = minimum(first.value + group, panels)
        return first.value < stop.value

    with k.repeat(advance):
        top = tiles * band.value // bands * tallest
        bottom = minimum(tiles * (band.value + 1) // bands * tallest, count)
        yield top, bottom - top, first.value, stop.value - first.value


def _finish(
    k: Kernel,
    columns: Columns,
    epilogue: expr.Expr,
    operands: Sequence[Array],
    out: Array,
    row: Value,
    panel: Value,
    sums: Array,
) -> None:
    """Run the epilogue on one row's sums for one panel, and store the result."""
    size = columns.per_panel
    start = panel * size
    is_whole = start + size <= columns.count
    for condition, stop in ((is_whole, None), (~is_whole, columns.count)):
        with k.when(condition):
            i = Lanes(start, size, stop)
            products = [sums[Lanes(half * size, size)] for half in range(columns.halves)]
            out[row, i] = lower(epilogue, [*products, *(each[row, i] for each in operands)])
