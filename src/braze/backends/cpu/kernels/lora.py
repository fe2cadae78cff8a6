"""Low-rank adapters, each row with its own: shrink it by A, then expand it by B.

Neighbours with the same adapter share a tile. A row's sums run in the same order in any tile.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import and_

import torch
from torch import Tensor

from braze.backends.base.lora_calls import LoraUpdate
from braze.backends.cpu.arguments import Workspace
from braze.backends.cpu.kernels.norm import inverse_rms
from braze.backends.cpu.kernels.outer_product import Tile
from braze.backends.cpu.language import (
    Array,
    Kernel,
    Lanes,
    Value,
    Var,
    constant,
    fma,
    minimum,
    where,
)
from braze.backends.cpu.launch import kernel

_TILE_ROWS = 4
_FEW_ROWS = 32
_SHARE_COLUMNS = 256  # Threads share out the output by runs of this many.


def launch(call: LoraUpdate, outs: Sequence[Tensor]) -> None:
    rows = len(call.x)
    lora_update(
        *(call.x, call.norm_gain, call.norm_eps, call.ids, call.spans, call.a, call.b, call.bias),
        outs[0],
        Workspace(torch.float32, (rows, call.max_rank)),
        Workspace(torch.float32, (rows,)),
    )


@kernel
def lora_update(
    k: Kernel,
    x: Array,
    gain: Array | None,
    eps: Value,
    ids: Array,
    spans: Array,
    a: Array,
    b: Array,
    bias: Array | None,
    out: Array,
    shrunk: Array,
    scales: Array,
) -> None:
    """The norm's scale is one number a row, so it is applied last."""
    rows, depth, width, vectors = x.size(0), x.size(1), out.size(1), k.target.tile_vectors
    blocks = (rows + _TILE_ROWS - 1) // _TILE_ROWS

    def for_tiles(block: Value, body: Callable[[list[Value], Value, Value], None]) -> None:
        """Call `body` with rows that share an adapter, its first row in `a`, and its rank."""

        def visit(tile: list[Value]) -> None:
            adapter = k.checked(ids[tile[0]], 0, spans.size(0) - 1)
            first = k.checked(spans[adapter, 0], 0, a.size(0))
            most = minimum(a.size(0) - first, shrunk.size(1))
            body(tile, first, k.checked(spans[adapter, 1], 0, most))

        top = block * _TILE_ROWS
        tile = [top + n for n in range(_TILE_ROWS)]
        alike = (ids[minimum(row, rows - 1)] == ids[top] for row in tile[1:])
        is_uniform = reduce(and_, alike, tile[-1] < rows)
        with k.when(is_uniform):
            visit(tile)
        with k.when(~is_uniform), k.loop(top, minimum(top + _TILE_ROWS, rows)) as row:
            visit([row])

    def share_out(body: Callable[..., None], size: Value, step: int) -> None:
        """Cover all rows and `range(size)`. With few rows, each thread reads its own weights."""
        parts, has_few_rows = (size + step - 1) // step, rows <= _FEW_ROWS
        with k.parallel(blocks * parts) as item:
            block = where(has_few_rows, item % blocks, item // parts)
            part = where(has_few_rows, item // blocks, item % parts)
            for_tiles(block, partial(body, part * step))

    def shrink(start: Value, tile: list[Value], first: Value, rank: Value) -> None:
        with k.when(start < rank):
            places = [minimum(start + n, rank - 1) for n in range(vectors)]  # The last repeats.
            sums = [[Var(constant(0, torch.float32, k.lanes)) for _ in places] for _ in tile]
            for i in k.vectors(depth):
                weights = [a[first + place, i] for place in places]
                for row, totals in zip(tile, sums, strict=True):
                    values = x[row, i] if gain is None else x[row, i] * gain[i]
                    for weight, total in zip(weights, totals, strict=True):
                        total.value = fma(values, weight, total.value)
            for row, totals in zip(tile, sums, strict=True):
                for place, total in zip(places, totals, strict=True):
                    shrunk[row, place] = total.value.sum()

    def expand(start: Value, tile: list[Value], first: Value, rank: Value) -> None:
        step = vectors * k.lanes
        with k.loop(start, minimum(start + _SHARE_COLUMNS, width), step) as column:
            is_whole = column + step <= width
            for condition, stop in ((is_whole, None), (~is_whole, width)):
                with k.when(condition):
                    runs = [Lanes(column + n * k.lanes, k.lanes, stop) for n in range(vectors)]
                    sums = Tile(k, len(tile), vectors)
                    with k.loop(rank) as place:
                        weights = [b[first + place, i] for i in runs]
                        sums.add([shrunk[row, place] for row in tile], weights)
                    for number, row in enumerate(tile):
                        # Without an adapter the sum is 0.0, and -1 times that is -0.0.
                        scale = where(rank > 0, 1.0 if gain is None else scales[row], -1.0)
                        for vector, i in enumerate(runs):
                            update = sums[number, vector] * scale
                            out[row, i] = update if bias is None else update + bias[i]

    if gain is not None:
        with k.parallel(rows) as row:
            scales[row] = inverse_rms(k, depth, x.at(row).__getitem__, eps)
    share_out(shrink, shrunk.size(1), vectors)
    k.barrier()
    share_out(expand, width, _SHARE_COLUMNS)
