"""A product with a matrix for each head, as a configuration of the matmul core."""

from collections.abc import Sequence

import torch
from torch import Tensor

from braze.backends.base import expert_calls
from braze.backends.cpu.kernels.matmul import core
from braze.backends.cpu.kernels.matmul.panels import PackedPanels
from braze.backends.cpu.kernels.matmul.scheme import Scheme
from braze.backends.cpu.kernels.matmul.staging import ColumnMap, stage
from braze.backends.cpu.kernels.matmul.weights import PanelWeight
from braze.backends.cpu.language import Array, Kernel, Lanes, Value, constant, minimum
from braze.backends.cpu.launch import kernel

_BLOCK_ROWS = 96


def launch(call: expert_calls.HeadLinear, outs: Sequence[Tensor]) -> None:
    weight = call.weight
    assert isinstance(weight, PanelWeight)
    scheme = weight.scheme
    head_linear(call.x, weight.mapping, weight.data, outs[0], target=scheme.target, scheme=scheme)


@kernel
def head_linear(
    k: Kernel, x: Array, mapping: ColumnMap, data: Array, out: Array, *, scheme: Scheme
) -> None:
    """A task is a block of one head's rows. No other reads them, so it stages them for itself."""
    tokens, heads = x.size(0), x.size(1)
    blocks, panels = (tokens + _BLOCK_ROWS - 1) // _BLOCK_ROWS, data.size(0) // heads
    staged = k.scratch(scheme.row_step.dtype, _BLOCK_ROWS, scheme.row_size)
    weights, group = PackedPanels(scheme, data), core.group_panels(scheme)
    no_eps = constant(0, torch.float32)
    with k.stealing(heads * blocks, constant(True, torch.bool)) as task:
        head, top = task // blocks, task % blocks * _BLOCK_ROWS
        count, first = minimum(tokens - top, _BLOCK_ROWS), head * panels
        with k.loop(count) as row:
            stage(k, scheme, mapping, x.at(top + row, head), None, no_eps, staged.at(row))

        def finish(row: Value, panel: Value, sums: Array) -> None:
            i = Lanes((panel - first) * scheme.width, scheme.width, out.size(2))
            out[top + row, head, i] = sums[Lanes(0, scheme.width)]

        with k.loop(0, panels, group) as panel:
            size = minimum(panels - panel, group)
            core.multiply(k, scheme, staged, count, weights, first + panel, size, finish)
