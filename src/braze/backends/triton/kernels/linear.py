"""Linear layers."""

from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor

from braze import expr
from braze.backends.base import PackedWeight, calls
from braze.backends.base.formats import NONE
from braze.backends.reference.weights import RowMajorWeight
from braze.backends.triton.kernels import matmul
from braze.backends.triton.kernels.common import tile_indices
from braze.backends.triton.kernels.lowering import device_function
from braze.backends.triton.kernels.matmul import accumulate, finish, weight_rows
from braze.backends.triton.kernels.quantized import staged
from braze.backends.triton.launch import kernel, matrix
from braze.backends.triton.target import Target, tiles

# Programs that run together cover this many tiles of rows, so that both operands stay in cache.
_BAND = tl.constexpr(8)


@kernel
def linear(
    x,
    weights,
    operands,
    out,
    n_rows,
    width,
    half,
    EPILOGUE: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
):
    down = (n_rows + ROWS - 1) // ROWS
    band_size = _BAND * (tl.num_programs(0) // down)
    band, place = tl.program_id(0) // band_size * _BAND, tl.program_id(0) % band_size
    height = tl.minimum(down - band, _BAND)
    rows, tile = tile_indices(band + place % height, ROWS), place // height

    is_row = rows < n_rows
    columns, is_column = weight_rows(tile, width, half, COLUMNS)
    total = tl.full((ROWS, COLUMNS), 0, tl.float32)
    total = accumulate(
        total, x, rows, is_row, weights, 0, columns, is_column, DEPTH, STEP, PRECISION
    )
    finish(total, out, operands, rows, is_row, tile, width, half, EPILOGUE)


def goes_to_blas(call: calls.Linear, out: Tensor, target: Target) -> bool:
    """A product of many rows in one float dtype, with no epilogue."""
    weight = call.weight
    if isinstance(weight, PackedWeight) and weight.format.is_quantized:
        return False
    dtype = call.x.dtype if call.norm_gain is None else torch.float32
    is_plain = call.epilogue == expr.Input(0) and dtype == weight.dtype == out.dtype
    return is_plain and not matmul.takes_vector_kernel(len(out), target)


def launch(call: calls.Linear, outs: Sequence[Tensor], target: Target) -> None:
    (out,), weight = outs, call.weight
    if isinstance(weight, Tensor):
        weight = RowMajorWeight.of(weight, NONE, call.gated, weight.dtype)
    assert isinstance(weight, RowMajorWeight)
    x = staged(call.x, weight, call.norm_gain, call.norm_eps, target)
    rows, width = out.shape
    if goes_to_blas(call, out, target):
        torch.mm(x, weight.unpack().T, out=out)
        return

    weights = matmul.weights_of(weight)
    height = matmul.tile_height(rows, target)
    tile = matmul.tile_for(height, weight.out_features, x, weights, target)
    linear(
        (tiles(rows, tile.rows) * tiles(weight.out_features, tile.columns),),
        *(matrix(x), weights, tuple(map(matrix, call.operands)), matrix(out), rows, width),
        width if call.gated else None,
        EPILOGUE=device_function(call.epilogue, 1 + call.gated + len(call.operands)),
        **tile.constants,
    )
