"""The experts' two products, as configurations of the matmul core.

The first gathers its rows by token, and the second accumulates its results by token. Each expert
is a range of panels in a stacked matrix.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from braze import expr, settings
from braze.backends.base import expert_calls
from braze.backends.base.expert_calls import EXPERT_ALIGNMENT
from braze.backends.cpu.arguments import Workspace
from braze.backends.cpu.kernels.matmul import core
from braze.backends.cpu.kernels.matmul.panels import PackedPanels
from braze.backends.cpu.kernels.matmul.scheme import Scheme
from braze.backends.cpu.kernels.matmul.staging import ColumnMap, stage
from braze.backends.cpu.kernels.matmul.weights import PanelWeight
from braze.backends.cpu.kernels.moe.plan import Held, Plan
from braze.backends.cpu.language import Array, Int, Kernel, Lanes, Value, constant, fma, minimum
from braze.backends.cpu.launch import kernel
from braze.backends.cpu.lowering import lower
from braze.errors import ArgumentError

# The grouped path takes this many (token, expert) pairs at a time, which then stay in cache.
_WAVE_PAIRS = 2 * core.BLOCK_ROWS
_BANDS_PER_THREAD = 4


class Product(NamedTuple):
    """One of the two products: its stacked weights, any biases, and room for its staged rows."""

    data: Array
    mapping: ColumnMap
    bias: Array | None
    staging: Array

    def biased(self, sums: Value, expert: Value, columns: Lanes) -> Value:
        return sums if self.bias is None else sums + self.bias[expert, columns]


@dataclass(frozen=True, eq=False)
class _Gathered(Array):
    """The rows `index` of an array."""

    index: Array

    def at(self, *index: Int) -> Array:
        return super().at(self.index[index[0]], *index[1:])


def launch(call: expert_calls.Moe, outs: Sequence[Tensor]) -> None:
    up, down = call.gate_up, call.down
    assert isinstance(up, PanelWeight)
    assert isinstance(down, PanelWeight)
    if up.scheme.target.name != down.scheme.target.name:
        raise ArgumentError("the experts' two matrices were packed for different instruction sets")
    tokens, top_k = call.ids.shape
    pairs = tokens * (top_k + call.shared)
    is_static = tokens <= settings.current().moe_static_max_tokens
    wave = pairs if is_static else min(pairs, _WAVE_PAIRS)

    def product(weight: PanelWeight, bias: Tensor | None, rows: int) -> tuple[object, ...]:
        staging = Workspace(weight.scheme.row_step.dtype, (rows, weight.scheme.row_size))
        return weight.data, weight.mapping, bias, staging

    moe(
        call.x,
        call.norm_gain,
        call.norm_eps,
        call.ids,
        call.weights,
        Held(call.shared, call.first_expert, call.highest_id),
        call.residual,
        outs[0],
        product(up, call.gate_up_bias, tokens),
        product(down, call.down_bias, wave),
        Plan.workspace(pairs, call.experts),
        Workspace(torch.float32, (wave, _row_size(down.in_features))),
        Workspace(torch.float32, (tokens, _row_size(up.in_features))),
        target=up.scheme.target,
        up_scheme=up.scheme,
        down_scheme=down.scheme,
        gate=call.gate,
    )


def _aligned(width: int) -> int:
    return width + -width % EXPERT_ALIGNMENT


def _row_size(width: int) -> int:
    """A cache line more, since rows a power of two apart compete for the cache."""
    return _aligned(width) + 16


@kernel
def moe(
    k: Kernel,
    x: Array,
    norm_gain: Array | None,
    norm_eps: Value,
    ids: Array,
    weights: Array,
    held: Held,
    residual: Array | None,
    out: Array,
    up_fields: tuple[Array, ColumnMap, Array | None, Array],
    down_fields: tuple[Array, ColumnMap, Array | None, Array],
    plan_fields: tuple[Array, ...],
    gated: Array,
    totals: Array,
    *,
    up_scheme: Scheme,
    down_scheme: Scheme,
    gate: expr.Expr,
) -> None:
    """Stage each token once; then, for as many pairs as `gated` holds, run both products.

    A token's experts are added in the order of their ids, whatever else is in the call.
    """
    up, down, plan = Product(*up_fields), Product(*down_fields), Plan(*plan_fields)
    hidden = up_scheme.depth
    with k.when(k.thread == 0):
        plan.fill(k, ids, weights, held)
    with k.parallel(x.size(0)) as token:
        staged = _staged(up_scheme, up).at(token)
        stage(k, up_scheme, up.mapping, x.at(token), norm_gain, norm_eps, staged)
        for i in k.vectors(hidden):
            totals[token, i] = 0.0 if residual is None else residual[token, i]
    k.barrier()

    with plan.waves(k, gated.size(0)) as runs:
        _gate(k, up_scheme, up, plan, runs, down_scheme.depth, gate, gated)
        k.barrier()
        with k.parallel(plan.run_starts[runs[1]] - plan.run_starts[runs[0]]) as pair:
            staged = _staged(down_scheme, down).at(pair)
            stage(k, down_scheme, down.mapping, gated.at(pair), None, norm_eps, staged)
        k.barrier()
        _project(k, down_scheme, down, plan, runs, hidden, totals)
        k.barrier()

    with k.parallel(x.size(0)) as token:
        for i in k.vectors(hidden):
            out[token, i] = totals[token, i]


def _staged(scheme: Scheme, product: Product) -> Array:
    staging = product.staging
    return staging.view(staging.dtype, staging.size(0), scheme.row_size)


def _gate(
    k: Kernel,
    scheme: Scheme,
    product: Product,
    plan: Plan,
    runs: tuple[Value, Value],
    columns: int,
    gate: expr.Expr,
    gated: Array,
) -> None:
    """Fill a row of `gated` for each pair. A task is one run times one group of panels."""
    half, group = scheme.width // 2, core.group_panels(scheme)
    panels, base = _aligned(columns) // half, plan.run_starts[runs[0]]
    groups, staged = panels // group, _staged(scheme, product)
    with k.stealing((runs[1] - runs[0]) * groups, constant(True, torch.bool)) as task:
        run = plan.run(runs[0] + task // groups)

        def finish(row: Value, panel: Value, sums: Array) -> None:
            i = Lanes((panel - run.expert * panels) * half, half)
            own = Lanes(i.start, half, columns)
            halves = [
                product.biased(sums[Lanes(n * half, half)], run.expert, own + n * columns)
                for n in range(2)
            ]
            gated[run.first - base + row, i] = lower(gate, halves)

        rows = _Gathered(**vars(staged), index=plan.tokens.offset(run.first))
        first, count = run.expert * panels + task % groups * group, constant(group, torch.int64)
        weights = PackedPanels(scheme, product.data)
        core.multiply(k, scheme, rows, run.rows, weights, first, count, finish)


def _project(
    k: Kernel,
    scheme: Scheme,
    product: Product,
    plan: Plan,
    runs: tuple[Value, Value],
    columns: int,
    totals: Array,
) -> None:
    """Add each pair's result to its token. A task owns a band of columns, so none share a sum."""
    panels, group = _aligned(columns) // scheme.width, core.group_panels(scheme)
    bands, base = minimum(k.threads * _BANDS_PER_THREAD, panels), plan.run_starts[runs[0]]
    with k.stealing(bands, constant(True, torch.bool)) as band, k.loop(*runs) as index:
        run, stop = plan.run(index), panels * (band + 1) // bands

        def finish(row: Value, panel: Value, sums: Array) -> None:
            pair, i = (
                run.first + row,
                Lanes((panel - run.expert * panels) * scheme.width, scheme.width),
            )
            total = totals.at(plan.tokens[pair])
            own = Lanes(i.start, scheme.width, columns)
            result = product.biased(sums[Lanes(0, scheme.width)], run.expert, own)
            total[i] = fma(result, plan.weights[pair], total[i])

        rows = _staged(scheme, product).offset(run.first - base)
        weights = PackedPanels(scheme, product.data)
        with k.loop(panels * band // bands, stop, group) as panel:
            first, count = run.expert * panels + panel, minimum(stop - panel, group)
            core.multiply(k, scheme, rows, run.rows, weights, first, count, finish)
