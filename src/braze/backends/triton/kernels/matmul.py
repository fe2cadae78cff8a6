"""The matmul core. Linear layers, experts and sparse convolution differ in the rows they name."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from braze.backends.base.formats import BLOCK
from braze.backends.reference.weights import RowMajorWeight
from braze.backends.triton.kernels.codes import Codes, codes_of, load_weights
from braze.backends.triton.kernels.common import dot, narrow, store_tile, tile_indices, widen
from braze.backends.triton.target import Target, power_of_two, tiles

SHORT_ROWS = 16
"""The fewest rows that matrix units take."""

MOST_SHORT_ROWS = 2 * SHORT_ROWS
"""More take a tall tile."""

# Two rows cost the vector kernel a second pass over the weights, which matrix units do not need.
_GEMV_ROWS = 1


class Weights(NamedTuple):
    """[columns, depth] floats with any strides, or the dense parts of a `QuantizedMatrix`."""

    data: Tensor
    stride: int
    depth_stride: int
    scales: Tensor | None
    offsets: Tensor | None = None
    subscales: Tensor | None = None
    form: Codes | None = None


def weights_of(weight: RowMajorWeight) -> Weights:
    matrix = weight.matrix
    if isinstance(matrix, Tensor):
        return Weights(matrix, matrix.stride(0), matrix.stride(1), None)
    parts = matrix.scales, matrix.offsets, matrix.subscales
    return Weights(matrix.codes, 0, 1, *parts, codes_of(matrix.format))


class Tile(NamedTuple):
    """With one row, the core is the matrix-vector kernel. A gated result is half as wide."""

    rows: int
    columns: int
    constants: dict[str, Any]


def takes_vector_kernel(rows: int, target: Target) -> bool:
    threshold = target.settings.gemv_threshold
    return rows <= (_GEMV_ROWS if threshold is None else threshold)


def tile_height(rows: int, target: Target) -> int:
    """The `rows` to give `tile_for`, for a product of this many."""
    if takes_vector_kernel(rows, target):
        return 1
    return SHORT_ROWS if rows <= MOST_SHORT_ROWS else rows


def tile_for(rows: int, columns: int, x: Tensor, weights: Weights, target: Target) -> Tile:
    """`rows` is 1, `SHORT_ROWS`, or more for the tallest tile, so there are three tiles a layer."""
    depth, stages, threads = power_of_two(x.shape[1]), 3, 128
    is_quantized = weights.scales is not None
    item_bytes = max(x.element_size(), weights.data.element_size())
    if target.large_tiles:
        rows, width, depth = rows if rows <= SHORT_ROWS else 256, 256, min(depth, 512)
    elif rows == 1:
        depth, stages = min(depth, 512), 1
        width = _filling(4096 // max(depth, 64), 2, columns, target)
    elif rows == SHORT_ROWS:
        width = _filling(64, 16, columns, target)
        depth = min(depth, (256 if width == 64 else 512) // item_bytes)
    else:
        rows, depth = 256 // item_bytes, min(depth, 128 // item_bytes)
        width = 128 if columns >= 2048 and not is_quantized else 64
        threads = 2 * width
    width = min(width, max(power_of_two(columns), 16))
    depth = max(depth, BLOCK if is_quantized else 16)
    # Each stage of the pipeline holds a tile of both operands, and widening takes room too.
    stage_bytes = (rows + width) * depth * item_bytes
    stages = max(min(stages, target.shared_memory // stage_bytes - 1), 1)
    is_split = x.dtype == torch.float32 and weights.data.dtype == torch.bfloat16
    if is_split and not target.can_pipeline_chained_dots(rows):
        stages = 1
    constants = {"DEPTH": x.shape[1], "ROWS": rows, "COLUMNS": width, "STEP": depth}
    options = {"num_warps": target.warps(threads), "num_stages": stages}
    return Tile(rows, width, constants | {"PRECISION": target.precision} | options)


def _filling(widest: int, narrowest: int, columns: int, target: Target) -> int:
    """With few rows, only narrow tiles give every compute unit some of the weights to read."""
    while widest > narrowest and tiles(columns, widest) < 2 * target.compute_units:
        widest //= 2
    return widest


@triton.jit
def weight_rows(tile, columns, half, COLUMNS: tl.constexpr):
    """A tile's rows of the weights. If gated, `half` rows part each gate from its neighbour."""
    places = tile_indices(tile, COLUMNS)
    if half is None:
        return places, places < columns
    else:
        return places // 2 + places % 2 * half, places // 2 < columns


@triton.jit
def accumulate(
    total,
    x,
    sources,
    is_source,
    weights,
    offset,
    rows,
    is_row,
    DEPTH: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """`total + x[sources] @ weights[rows].T`. Float weights start `offset` elements in."""
    IS_VECTOR: tl.constexpr = total.shape[0] == 1
    if IS_VECTOR:
        sums = tl.full((total.shape[1], STEP), 0, tl.float32)
    for first in range(0, DEPTH, STEP):
        steps = (first + tl.arange(0, STEP)).to(tl.int64)[None, :]
        inside = steps < DEPTH
        a = tl.load(x.data + sources[:, None] * x.stride + steps, is_source[:, None] & inside, 0)
        if weights.scales is None:
            places = offset + rows[:, None] * weights.stride + steps * weights.depth_stride
            b = tl.load(weights.data + places, is_row[:, None] & inside, 0)
        else:
            b = load_weights(weights, rows, is_row, first, DEPTH, STEP)
            if not IS_VECTOR:
                b = narrow(b, tl.bfloat16)
        if IS_VECTOR:
            sums += a.to(tl.float32) * b.to(tl.float32)
        else:
            total = dot(a, tl.trans(b), total, PRECISION)
    if IS_VECTOR:
        total += tl.sum(sums, 1)[None, :]
    return total


@triton.jit
def finish(total, out, operands, targets, is_target, tile, width, half, EPILOGUE: tl.constexpr):
    """Store the epilogue of a tile, and of the operands' elements there, in the rows `targets`."""
    if half is None:
        inputs = (total,)
    else:
        gate, gated = tl.split(tl.reshape(total, (total.shape[0], total.shape[1] // 2, 2)))
        inputs = (gate, gated)  # type: ignore[assignment]
    columns = tile_indices(tile, inputs[0].shape[1])
    mask = is_target[:, None] & (columns < width)[None, :]
    for number in tl.static_range(len(operands)):
        places = targets[:, None] * operands[number].stride + columns[None, :]
        operand = tl.load(operands[number].data + places, mask, other=0)
        inputs += (widen(operand),)  # type: ignore[assignment]
    store_tile(out, targets, columns, EPILOGUE(inputs), mask)
