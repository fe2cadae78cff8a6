"""Sparse convolution: the matmul core, on just the rows that have each neighbour.

A thread owns a block of sites and keeps their sums in scratch. Every sum takes its taps in
order, so the result does not depend on how the work is divided.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from braze import expr
from braze.backends.base import sparse_calls as calls
from braze.backends.cpu.kernels.matmul import core
from braze.backends.cpu.kernels.matmul.bfloat16 import Bfloat16Scheme
from braze.backends.cpu.kernels.matmul.floats import FloatScheme
from braze.backends.cpu.kernels.matmul.panels import (
    Columns,
    MatrixPanels,
    PackedPanels,
    Panels,
    Place,
    chunk_steps,
)
from braze.backends.cpu.kernels.matmul.scheme import Scheme
from braze.backends.cpu.kernels.matmul.staging import ColumnMap, stage
from braze.backends.cpu.kernels.matmul.weights import PanelWeight
from braze.backends.cpu.language import Array, Kernel, Lanes, Value, Var, constant, minimum, where
from braze.backends.cpu.language.kernel import CACHE_LINE
from braze.backends.cpu.launch import kernel
from braze.backends.cpu.lowering import lower
from braze.backends.cpu.target import current_target
from braze.runtime.arithmetic import cdiv
from braze.runtime.processor import compute_units

# Weights are read again for each block of sites, and inputs for each group of columns.
_BLOCK_SITES = 640
_GROUP_COLUMNS = 512
_TASKS_PER_THREAD = 8
# How many links ahead of the tile rows and sums are prefetched.
_LINKS_AHEAD = 12
# Longer rows compete for the same few places in the cache, unless they are staged.
_LONGEST_IN_PLACE = 256
_STAGING_BYTES = 2 << 20
_STAGING_HINTS = 1 << 13


@dataclass(frozen=True)
class _NarrowScheme(FloatScheme):
    """Panels of `panel_vectors` vectors, which fit layers of 16, 32 or 96 channels exactly."""

    panel_vectors: int

    @property
    def width(self) -> int:
        return self.panel_vectors * self.target.lanes


def _scheme(call: calls.SparseConv) -> Scheme:
    weight, depth, target = call.weight, call.x.shape[1], current_target()
    scheme: Scheme
    if isinstance(weight, PanelWeight):
        scheme, target = weight.scheme, weight.scheme.target
    else:
        vectors = cdiv(call.out_channels, target.lanes)
        panel_vectors = cdiv(vectors, cdiv(vectors, target.tile_vectors))
        scheme = _NarrowScheme(target, depth, torch.float32, panel_vectors)
    is_bfloat16 = call.x.dtype == weight.dtype == torch.bfloat16 and isinstance(scheme, FloatScheme)
    if is_bfloat16 and target.bfloat16_dot is not None:
        pairs = Bfloat16Scheme(target, depth, torch.bfloat16, isinstance(weight, Tensor))
        if 2 * scheme.width > pairs.width:  # Or a narrow panel is as fast.
            return pairs
    return scheme


def launch(call: calls.SparseConv, outs: Sequence[Tensor]) -> None:
    (sites, columns), scheme, weight = outs[0].shape, _scheme(call), call.weight
    if isinstance(weight, Tensor):
        data, mapping = weight, ColumnMap()
    else:
        assert isinstance(weight, PanelWeight)
        data, mapping = weight.data, weight.mapping
    panels, blocks = cdiv(columns, scheme.width), cdiv(sites, _BLOCK_SITES)
    groups = cdiv(_TASKS_PER_THREAD * compute_units(), blocks)
    group_panels = max(cdiv(panels, groups), core.group_panels(scheme))
    sparse_conv(
        call.x,
        mapping,
        data,
        call.neighbours,
        call.operands,
        outs[0],
        cdiv(sites, blocks),
        min(group_panels, _GROUP_COLUMNS // scheme.width),
        target=scheme.target,
        scheme=scheme,
        epilogue=call.epilogue,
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
    mapping: ColumnMap,
    data: Array,
    neighbours: Array,
    operands: tuple[Array, ...],
    out: Array,
    block_sites: Value,
    group_panels: Value,
    *,
    scheme: Scheme,
    epilogue: expr.Expr,
) -> None:
    """`out[site] = epilogue(sum(weight[:, tap] @ x[neighbours[tap, site]]), *operands)`.

    `data` is the plain weight [out, taps, in], or the packed panels of one tap after another.
    """
    columns, taps = Columns(out.size(1), scheme.width, 1), neighbours.size(0)
    groups = (group_panels + columns.panels - 1) // group_panels
    blocks = (out.size(0) + block_sites - 1) // block_sites
    sums = k.scratch(torch.float32, _GROUP_COLUMNS // scheme.width, _BLOCK_SITES + 1, scheme.width)
    staged = None if _reads_in_place(scheme, x) else _StagedRows(k, scheme, mapping, x)
    with k.stealing(blocks * groups, constant(True, torch.bool)) as task:
        top, first_panel = task % blocks * block_sites, task // blocks * group_panels
        sites = minimum(out.size(0) - top, block_sites)
        panels = minimum(columns.panels - first_panel, group_panels)
        with k.loop(panels) as panel, k.loop(sites) as site:
            sums[panel, site, Lanes(0, scheme.width)] = 0.0
        with k.loop(taps) as tap:
            links = _list_links(k, neighbours.at(tap).offset(top), sites, x.size(0))
            with k.when(links.total > 0):
                rows = x if staged is None else staged.gather(links)
                weights = _tap_weights(k, scheme, data, columns, tap, taps, first_panel)
                _add_tap(k, scheme, rows, links, weights, panels, sums)
        with k.loop(sites) as site, k.loop(panels) as panel:
            start = (first_panel + panel) * scheme.width
            is_whole = start + scheme.width <= columns.count
            for condition, stop in ((is_whole, None), (~is_whole, columns.count)):
                with k.when(condition):
                    i, total = Lanes(start, scheme.width, stop), sums.at(panel, site)
                    others = (each[top + site, i] for each in operands)
                    out[top + site, i] = lower(epilogue, [total[Lanes(0, scheme.width)], *others])


def _list_links(k: Kernel, neighbours: Array, sites: Value, rows: Value) -> _Links:
    linked_sites, linked_rows = (
        k.scratch(torch.int64, _BLOCK_SITES + _LINKS_AHEAD) for _ in range(2)
    )
    count = Var(0)
    with k.loop(sites) as site:  # With no branch: presence is too irregular to predict.
        row = k.checked(neighbours[site], -1, rows - 1)
        linked_sites[count.value], linked_rows[count.value] = site, row
        count.value += (row >= 0).to(torch.int64)
    return _Links(linked_sites, linked_rows, count.value)


def _reads_in_place(scheme: Scheme, x: Array) -> bool:
    """Whether the rows of `x` already are what staging would make of them."""
    is_plain = isinstance(scheme, FloatScheme) and x.dtype == scheme.row_step.dtype == torch.float32
    return is_plain and scheme.steps == scheme.depth <= _LONGEST_IN_PLACE


class _StagedRows:
    """The rows that a thread staged lately. Taps share most of theirs, and quantising one is slow.

    Slots fill in order, and are all given up when the next tap's rows might not fit. A hint is
    believed only if its slot is in use and names the row, so hints need no clearing.
    """

    def __init__(self, k: Kernel, scheme: Scheme, mapping: ColumnMap, x: Array) -> None:
        self._k, self._scheme, self._mapping, self._x = k, scheme, mapping, x
        dtype = scheme.row_step.dtype
        fitting = _STAGING_BYTES // (scheme.row_size * dtype.itemsize)
        self._capacity = min(max(fitting, _BLOCK_SITES), _STAGING_HINTS)
        self._rows = k.scratch(dtype, self._capacity, scheme.row_size)
        self._owners = k.scratch(torch.int64, _STAGING_HINTS)
        self._hints = k.scratch(torch.int32, _STAGING_HINTS)
        self._used = Var(0)

    def gather(self, links: _Links) -> Array:
        """Stage the linked rows, and renumber them to their places in the array returned."""
        k, x, used, last = self._k, self._x, self._used, _STAGING_HINTS - 1
        first = where(used.value + links.total > self._capacity, 0, used.value)
        used.value = first
        with k.loop(links.total) as n:
            row = links.rows[n]
            hint = self._hints[row & last].to(torch.int64) & last
            is_staged = (hint < used.value) & (self._owners[hint] == row)
            self._owners[used.value] = row
            self._hints[row & last] = links.rows[n] = where(is_staged, hint, used.value)
            used.value += (~is_staged).to(torch.int64)
        with k.loop(first, used.value) as slot:
            _prefetch(x.at(self._owners[(slot + 2) & last]), self._scheme.depth * x.dtype.itemsize)
            row, no_eps = self._owners[slot], constant(0, torch.float32)
            stage(k, self._scheme, self._mapping, x.at(row), None, no_eps, self._rows.at(slot))
        return self._rows


class _TapWeights(NamedTuple):
    """One tap's panels, the first that a task takes, and where the next tap has that one."""

    panels: Panels
    first: Value
    following: Place


def _tap_weights(
    k: Kernel, scheme: Scheme, data: Array, columns: Columns, tap: Value, taps: Value, first: Value
) -> _TapWeights:
    if data.dtype == torch.uint8:
        per_tap = data.size(0) // taps
        start = tap * per_tap + first
        following = Place(start + per_tap, constant(0, torch.int64))
        return _TapWeights(PackedPanels(scheme, data), start, following)
    assert isinstance(scheme, FloatScheme)
    matrix, tap_stride = data.at(0, tap).pointer, data.strides[1]
    assert isinstance(tap_stride, Value)
    plain = Array(matrix, data.dtype, data.shape[::2], data.strides[::2])
    panels = MatrixPanels(k, scheme, plain, columns, transposed=False)
    return _TapWeights(panels, first, Place(first, tap_stride))


def _add_tap(
    k: Kernel,
    scheme: Scheme,
    rows: Array,
    links: _Links,
    weights: _TapWeights,
    panels: Value,
    sums: Array,
) -> None:
    """Add the linked rows times one tap's weights to the sums, a chunk of a panel at a time."""
    chunk = chunk_steps(scheme)
    with k.loop(panels) as panel, k.loop(0, scheme.steps, chunk) as first:
        now, steps = Place(weights.first + panel, first), minimum(scheme.steps - first, chunk)
        ends_panel = first + chunk >= scheme.steps
        within = now.panel + ends_panel.to(torch.int64), where(ends_panel, 0, first + chunk)
        ends_tap = ends_panel & (panel == panels - 1)
        later = Place(*(where(ends_tap, *x) for x in zip(weights.following, within, strict=True)))
        current = weights.panels.chunk(*now, steps)
        ahead = weights.panels.prefetcher(k, now, later, links.total)

        def row_at(n: Value) -> Array:
            return rows.at(links.rows[n])

        def sums_at(n: Value) -> Array:
            return sums.at(panel, links.sites[n])

        def fetch_links(top: Value, bottom: Value) -> None:
            with k.loop(top + _LINKS_AHEAD, bottom + _LINKS_AHEAD) as n:
                _prefetch(
                    row_at(n).offset(first * scheme.row_step.size), chunk * scheme.row_step.nbytes
                )
                _prefetch(sums_at(n), scheme.width * sums.dtype.itemsize)

        core.accumulate(
            k, scheme, links.total, row_at, sums_at, current, first, steps, ahead, fetch_links
        )


def _prefetch(row: Array, nbytes: int) -> None:
    """The start of `row`. The processor follows a longer one by itself."""
    for offset in range(0, min(nbytes, 8 * CACHE_LINE), CACHE_LINE):
        row.prefetch(offset // row.dtype.itemsize)
