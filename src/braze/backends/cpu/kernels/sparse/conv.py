"""Sparse convolution: the matmul core, on just the rows that have each neighbour.

A thread owns a block of sites and keeps their sums in scratch. Every sum takes its taps in
order, so the result does not depend on how the work is divided.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from braze.backends.base import sparse_calls as calls
from braze.backends.cpu.kernels.matmul import core
from braze.backends.cpu.kernels.matmul.floats import FloatScheme
from braze.backends.cpu.kernels.matmul.panels import Columns, MatrixPanels, Place, chunk_steps
from braze.backends.cpu.language import Array, Kernel, Lanes, Value, Var, minimum, where
from braze.backends.cpu.language.kernel import CACHE_LINE
from braze.backends.cpu.launch import kernel
from braze.backends.cpu.target import current_target
from braze.runtime.arithmetic import cdiv
from braze.runtime.processor import compute_units

# Weights are packed again for each block of sites, and inputs for each group of columns.
_BLOCK_SITES = 640
_GROUP_COLUMNS = 512
_TASKS_PER_THREAD = 8
_GATHER_AHEAD = 8


def launch(call: calls.SparseConv, outs: Sequence[Tensor]) -> None:
    scheme = FloatScheme(current_target(), call.x.shape[1], torch.float32)
    sites, columns = outs[0].shape
    panels, blocks = cdiv(columns, scheme.width), cdiv(sites, _BLOCK_SITES)
    groups = max(cdiv(columns, _GROUP_COLUMNS), cdiv(_TASKS_PER_THREAD * compute_units(), blocks))
    group_panels = max(cdiv(panels, groups), core.group_panels(scheme))
    sparse_conv(
        call.x,
        call.weight,
        call.neighbours,
        call.bias,
        outs[0],
        cdiv(sites, blocks),
        group_panels,
        target=scheme.target,
        scheme=scheme,
    )


class _Links(NamedTuple):
    """The `total` sites of a block that have a neighbour at one tap, and those neighbours."""

    sites: Array
    rows: Array
    total: Value


@kernel
def sparse_conv(
    k: Kernel,
    x: Array,
    weight: Array,
    neighbours: Array,
    bias: Array | None,
    out: Array,
    block_sites: Value,
    group_panels: Value,
    *,
    scheme: FloatScheme,
) -> None:
    """`out[site] = bias + sum(weight[:, tap] @ x[neighbours[tap, site]])`, over present taps."""
    columns = Columns(out.size(1), scheme.width, 1)
    groups = (group_panels + columns.panels - 1) // group_panels
    blocks = (out.size(0) + block_sites - 1) // block_sites
    sums = k.scratch(torch.float32, _GROUP_COLUMNS // scheme.width, _BLOCK_SITES + 1, scheme.width)
    with k.parallel(blocks * groups, dynamic=True) as task:
        top, first_panel = task % blocks * block_sites, task // blocks * group_panels
        sites = minimum(out.size(0) - top, block_sites)
        panels = minimum(columns.panels - first_panel, group_panels)
        with k.loop(panels) as panel:
            i = Lanes((first_panel + panel) * scheme.width, scheme.width, columns.count)
            start = 0.0 if bias is None else bias[i]
            with k.loop(sites) as site:
                sums[panel, site, Lanes(0, scheme.width)] = start
        with k.loop(weight.size(1)) as tap:
            links = _list_links(k, neighbours.at(tap).offset(top), sites, x.size(0))
            matrix = Array(
                weight.at(0, tap).pointer, weight.dtype, weight.shape[::2], weight.strides[::2]
            )
            with k.when(links.total > 0):
                _add_tap(k, scheme, x, links, matrix, columns, first_panel, panels, sums)
        _store(k, sums, sites, panels, first_panel, out.offset(top))


def _list_links(k: Kernel, neighbours: Array, sites: Value, rows: Value) -> _Links:
    linked_sites = k.scratch(torch.int32, _BLOCK_SITES)
    linked_rows = k.scratch(torch.int64, _BLOCK_SITES + _GATHER_AHEAD)
    count = Var(0)
    with k.loop(sites) as site:  # With no branch: presence is too irregular to predict.
        row = k.checked(neighbours[site], -1, rows - 1)
        linked_sites[count.value], linked_rows[count.value] = site, row
        count.value += (row >= 0).to(torch.int64)
    return _Links(linked_sites, linked_rows, count.value)


def _add_tap(
    k: Kernel,
    scheme: FloatScheme,
    x: Array,
    links: _Links,
    matrix: Array,
    columns: Columns,
    first_panel: Value,
    panels: Value,
    sums: Array,
) -> None:
    """Add the linked rows times one tap's `matrix` to the sums, a chunk of the depth at a time."""
    chunk = chunk_steps(scheme)
    part = FloatScheme(scheme.target, chunk, torch.float32)
    staged = k.scratch(torch.float32, _BLOCK_SITES, part.row_size)
    weights = MatrixPanels(k, scheme, matrix, columns, transposed=False)
    with k.loop(0, scheme.steps, chunk) as first:
        steps = minimum(scheme.steps - first, chunk)
        _gather(k, scheme, x, links, first, staged)
        with k.loop(panels) as panel:
            now = Place(first_panel + panel, first)
            packed = weights.chunk(*now, steps)
            is_last = panel == panels - 1
            later = Place(
                first_panel + where(is_last, 0, panel + 1), first + where(is_last, steps, 0)
            )
            ahead = weights.prefetcher(k, now, later, links.total)

            def sums_at(n: Value) -> Array:
                return sums.at(panel, links.sites[n])

            core.accumulate(k, part, links.total, staged.at, sums_at, packed, 0, steps, ahead)


def _gather(
    k: Kernel, scheme: FloatScheme, x: Array, links: _Links, first: Value, staged: Array
) -> None:
    """Stage the chunk from `first` on of each linked row."""
    chunk = chunk_steps(scheme)
    last = (scheme.steps - 1) // chunk * chunk
    for depth, applies in ((chunk, first < last), (scheme.depth - last, first == last)):
        part = FloatScheme(scheme.target, depth, torch.float32)
        with k.when(applies), k.loop(links.total) as n:
            ahead = x.at(links.rows[n + _GATHER_AHEAD]).offset(first)
            for offset in range(0, depth, CACHE_LINE // x.dtype.itemsize):
                ahead.prefetch(offset)
            part.stage_row(k, x.at(links.rows[n]).offset(first).__getitem__, staged.at(n))


def _store(
    k: Kernel, sums: Array, sites: Value, panels: Value, first_panel: Value, out: Array
) -> None:
    width = sums.shape[2]
    assert isinstance(width, int)
    with k.loop(sites) as site, k.loop(panels) as panel:
        start = (first_panel + panel) * width
        is_whole = start + width <= out.size(1)
        for condition, stop in ((is_whole, None), (~is_whole, out.size(1))):
            with k.when(condition):
                out[site, Lanes(start, width, stop)] = sums[panel, site, Lanes(0, width)]
