"""Sparse convolution as an implicit product, and its neighbour maps."""

from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor

from braze.backends.base import sparse_calls as calls
from braze.backends.reference.weights import RowMajorWeight
from braze.backends.triton.kernels import matmul
from braze.backends.triton.kernels.common import tile_indices
from braze.backends.triton.kernels.lowering import device_function
from braze.backends.triton.kernels.matmul import SHORT_ROWS, accumulate, finish, weight_rows
from braze.backends.triton.kernels.quantized import staged
from braze.backends.triton.launch import kernel, matrix
from braze.backends.triton.target import Target, tiles

_MOST_SORTED_TAPS = 62


@kernel
def neighbour_map(
    keys,
    rows,
    sites,
    offsets,
    out,
    n_voxels,
    n_halvings,
    n_sites,
    n_out_stride,
    n_axis_bits,
    AXES: tl.constexpr,
    SITES: tl.constexpr,
):
    """Search the sorted `keys` for each site plus one tap's offset."""
    places, tap = tile_indices(tl.program_id(0), SITES), tl.program_id(1).to(tl.int64)
    is_site = places < n_sites
    wanted = tl.load(sites.data + places * sites.stride, is_site, other=0).to(tl.int64)
    inside = is_site
    for axis in tl.static_range(AXES):
        at = tl.load(sites.data + places * sites.stride + 1 + axis, is_site, other=0).to(tl.int64)
        at += tl.load(offsets.data + tap * offsets.stride + axis)
        inside &= at >> n_axis_bits == 0
        wanted = (wanted << n_axis_bits) + at
    below = tl.full((SITES,), 0, tl.int64)  # How many keys are less than the one wanted.
    for halving in range(n_halvings):
        trial = below + (tl.full((), 1, tl.int64) << n_halvings - 1 - halving)
        is_key = inside & (trial <= n_voxels)
        below = tl.where(is_key & (tl.load(keys + trial - 1, is_key, 0) < wanted), trial, below)
    inside &= below < n_voxels
    inside &= tl.load(keys + below, inside, other=0) == wanted
    tl.store(out + tap * n_out_stride + places, tl.load(rows + below, inside, other=-1), is_site)


@kernel
def sparse_conv(
    x,
    weights,
    tap_stride,
    tap_rows,
    neighbours,
    order,
    operands,
    out,
    width,
    n_voxels,
    n_sites,
    n_neighbours_stride,
    EPILOGUE: tl.constexpr,
    TAPS: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
):
    places = tile_indices(tl.program_id(0), ROWS)
    is_site = places < n_sites
    sites = tl.load(order + places, is_site, other=0)
    columns, is_column = weight_rows(tl.program_id(1), width, None, COLUMNS)
    total = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for number in range(TAPS):
        tap = tl.cast(number, tl.int64)
        rows = tl.load(neighbours + tap * n_neighbours_stride + sites, is_site, -1).to(tl.int64)
        is_row = (rows >= 0) & (rows < n_voxels)
        if tl.max(is_row.to(tl.int32)) > 0:
            offset, own = tap * tap_stride, tap * tap_rows + columns
            total = accumulate(
                total, x, rows, is_row, weights, offset, own, is_column, DEPTH, STEP, PRECISION
            )
    finish(total, out, operands, sites, is_site, tl.program_id(1), width, None, EPILOGUE)


def launch_neighbour_map(call: calls.NeighbourMap, outs: Sequence[Tensor], target: Target) -> None:
    keys, rows = calls.voxel_keys(call.coords, call.axis_bits).sort(stable=True)
    (out,), size = outs, 2048 if target.large_tiles else 256
    neighbour_map(
        (tiles(len(call.sites), size), len(call.offsets)),
        *(keys, rows, matrix(call.sites), matrix(call.offsets), out),
        *(len(keys), len(keys).bit_length(), len(call.sites), out.stride(0), call.axis_bits),
        AXES=call.offsets.shape[1],
        SITES=size,
        num_warps=target.warps(256),
    )


def launch(call: calls.SparseConv, outs: Sequence[Tensor], target: Target) -> None:
    (taps, sites), width, x, weight = call.neighbours.shape, call.out_channels, call.x, call.weight
    if isinstance(weight, Tensor):
        weights = matmul.Weights(weight, weight.stride(0), 1, None)
        tap_stride, tap_rows = weight.stride(1), 0
    else:
        assert isinstance(weight, RowMajorWeight)
        x, weights = staged(x, weight, None, 0.0, target), matmul.weights_of(weight)
        tap_stride, tap_rows = 0, weight.out_features // taps
    tile = matmul.tile_for(2 * SHORT_ROWS, width, x, weights, target)
    sparse_conv(
        (tiles(sites, tile.rows), tiles(width, tile.columns)),
        *(matrix(x), weights, tap_stride, tap_rows, call.neighbours),
        *(_alike_together(call.neighbours), tuple(map(matrix, call.operands)), matrix(outs[0])),
        *(width, len(x), sites, call.neighbours.stride(0)),
        EPILOGUE=device_function(call.epilogue, 1 + len(call.operands)),
        TAPS=taps,
        **tile.constants,
    )


def _alike_together(neighbours: Tensor) -> Tensor:
    """Sites in order of which neighbours they have, so that whole tiles can skip a tap."""
    present = neighbours[:_MOST_SORTED_TAPS] >= 0
    bits = torch.arange(len(present), device=neighbours.device)
    return (present.long() << bits[:, None]).sum(0).argsort(stable=True)
