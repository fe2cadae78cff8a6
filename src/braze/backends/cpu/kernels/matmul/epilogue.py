"""A linear layer's epilogue. It is compiled apart from the product, which takes far longer."""

import torch
from torch import Tensor

from braze import expr
from braze.backends.base import calls
from braze.backends.cpu.arguments import Subroutine
from braze.backends.cpu.kernels.matmul.scheme import Scheme
from braze.backends.cpu.language import Array, Kernel, Lanes, Value, minimum
from braze.backends.cpu.language.kernel import CACHE_LINE
from braze.backends.cpu.launch import kernel
from braze.backends.cpu.lowering import lower

# A larger output does not stay in L2, and a shallow product would wait mostly for its stores.
_CACHED_OUTPUTS = 1 << 19
_ROWS_AHEAD = 12


def bind_epilogue(call: calls.Linear, scheme: Scheme, out: Tensor) -> Subroutine:
    """`epilogue` for this call. The product passes it the arguments up to `strip`."""
    layout = {"width": scheme.width, "halves": 1 + call.gated, "strips": scheme.strips}
    return epilogue.bind(8, call.operands, out, program=call.epilogue, quick=True, **layout)


@kernel
def epilogue(
    k: Kernel,
    sums_address: Value,
    panel_stride: Value,
    row_stride: Value,
    first_row: Value,
    rows: Value,
    first_panel: Value,
    panels: Value,
    strip: Value,
    operands: tuple[Array, ...],
    out: Array,
    *,
    program: expr.Expr,
    width: int,
    halves: int,
    strips: int,
) -> None:
    """Store `program` of a tile's sums, which are [panels, rows, width], and of `operands`."""
    per_panel, columns = width // halves, out.size(1)
    tile = Array.dense(sums_address, torch.float32, panels, panel_stride)
    with k.loop(rows) as row, k.loop(panels) as panel:
        sums, start = tile.at(panel).offset(row * row_stride), (first_panel + panel) * per_panel
        start += strip * k.lanes

        def store(first: Value | int, lanes: int, stop: Value | None) -> None:
            i = first_row + row, Lanes(start + first, lanes, stop)
            products = [sums[Lanes(first + half * per_panel, lanes)] for half in range(halves)]
            out[i] = lower(program, [*products, *(each[i] for each in operands)])

        is_whole = (start + per_panel <= columns) & (strips == 1)
        if strips == 1:
            with k.when(is_whole):
                store(0, per_panel, None)
                with k.when(out.size(0) * columns > _CACHED_OUTPUTS):
                    for line in range(0, per_panel, CACHE_LINE // out.dtype.itemsize):
                        out.prefetch(first_row + row + _ROWS_AHEAD, start + line)
        with k.when(~is_whole):
            with k.loop(0, minimum(columns - start, per_panel), k.lanes * strips) as first:
                store(first, k.lanes, columns)
