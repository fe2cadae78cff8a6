"""The short causal convolution, the gated delta rule and the Mamba-2 scan.

One program takes its share of a state through a whole sequence, so a source may be its own target.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from braze import expr
from braze.backends.base.recurrent_calls import L2_NORM_EPS, CausalConv, Scan
from braze.backends.triton.kernels import maths
from braze.backends.triton.kernels.common import (
    load_tile,
    load_within,
    put,
    store_tile,
    tile_indices,
)
from braze.backends.triton.kernels.lowering import device_function
from braze.backends.triton.launch import heads, kernel, matrix, optional_matrix
from braze.backends.triton.target import Target, power_of_two, tiles

LARGEST_KEY = 1024
"""A strip of a state stays in registers."""

_L2_NORM_EPS = tl.constexpr(L2_NORM_EPS)
_STRIP_ELEMENTS = 2048


@triton.jit
def _locate(starts, sources, targets, n_rows, n_pages):
    """This program's sequence: its first row, the one after its last, its source and its target."""
    number = tl.program_id(0)
    first = load_within(starts + number, True, 0, n_rows)
    stop = load_within(starts + number + 1, True, first, n_rows)
    source = load_within(sources + number, True, -1, n_pages - 1)
    return first, stop, source, load_within(targets + number, True, 0, n_pages - 1)


@triton.jit
def _conv_inputs(x, gate, history, rows, columns, mask, first, PAST: tl.constexpr):
    """The gated inputs of `rows`. Those before `first` are in the state, or else are zeros."""
    is_new = (rows >= first)[:, None]
    inputs = load_tile(x, rows, columns, mask & is_new)
    if gate is not None:
        inputs *= load_tile(gate, rows, columns, mask & is_new)
    state, stride, held = history
    ages = (rows - first + PAST)[:, None]
    return inputs + tl.load(state + ages * stride + columns[None, :], mask & (ages < held), other=0)


@kernel
def causal_conv(
    x,
    weight,
    bias,
    input_gate,
    output_gate,
    states,
    starts,
    sources,
    targets,
    out,
    n_rows,
    n_pages,
    ACTIVATION: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    AGES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    first, stop, source, target = _locate(starts, sources, targets, n_rows, n_pages)
    columns = tile_indices(tl.program_id(1), COLUMNS)
    is_channel = columns < CHANNELS
    history = (states.data + source * states.stride, CHANNELS, tl.where(source < 0, 0, TAPS - 1))
    top = first
    while top < stop:
        rows = top + tl.arange(0, ROWS)
        mask = (rows < stop)[:, None] & is_channel[None, :]
        total = tl.full((ROWS, COLUMNS), 0, tl.float32)
        for tap in tl.static_range(TAPS):
            earlier = rows + (tap + 1 - TAPS)
            inputs = _conv_inputs(x, input_gate, history, earlier, columns, mask, first, TAPS - 1)
            taps = tl.load(weight.data + tap * weight.stride + columns, is_channel, other=0)
            total += inputs * taps.to(tl.float32)[None, :]
        if bias is not None:
            total += tl.load(bias + columns, is_channel, other=0).to(tl.float32)[None, :]
        total = ACTIVATION((total,))
        if output_gate is not None:
            total *= load_tile(output_gate, rows, columns, mask)
        store_tile(out, rows, columns, total, mask)
        top += ROWS
    ages = tl.arange(0, AGES)
    kept = (ages < tl.where(first < stop, TAPS - 1, 0))[:, None] & is_channel[None, :]
    newest = stop - (TAPS - 1) + ages
    latest = _conv_inputs(x, input_gate, history, newest, columns, kept, first, TAPS - 1)
    tl.debug_barrier()  # The target may be the source, which other warps must have read by now.
    page = states.data + target * states.stride
    tl.store(page + ages[:, None] * CHANNELS + columns[None, :], latest, kept)


@triton.jit
def _head_of(x, row, head, dims, mask):
    pointers = x.data + row * x.stride + head * x.head_stride + dims
    return tl.load(pointers, mask, other=0).to(tl.float32)


@kernel
def scan(
    query,
    key,
    value,
    dt,
    beta,
    dt_bias,
    rate,
    skip,
    dt_min,
    dt_max,
    states,
    starts,
    sources,
    targets,
    out,
    n_rows,
    n_pages,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    first, stop, source, target = _locate(starts, sources, targets, n_rows, n_pages)
    head, columns = tl.program_id(1).to(tl.int64), tile_indices(tl.program_id(2), COLUMNS)
    dims = tl.arange(0, KEYS)
    is_dim, is_column = dims < KEY_SIZE, columns < VALUE_SIZE
    strip = states.data + (head * KEY_SIZE + dims[:, None]) * VALUE_SIZE + columns[None, :]
    read = (dims < tl.where(source < 0, 0, KEY_SIZE))[:, None] & is_column[None, :]
    state = tl.load(strip + source * states.stride, read, other=0)
    own_bias, own_rate = tl.load(dt_bias + head).to(tl.float32), tl.load(rate + head).to(tl.float32)
    row = first
    while row < stop:
        q = _head_of(query, row, head // GROUP, dims, is_dim)
        k = _head_of(key, row, head // GROUP, dims, is_dim)
        v = _head_of(value, row, head, columns, is_column)
        raw = tl.load(dt.data + row * dt.stride + head).to(tl.float32) + own_bias
        step = tl.maximum(raw, 0) + maths.log1p(tl.exp(-tl.abs(raw)))
        step = tl.where(step < dt_min, dt_min, tl.where(step > dt_max, dt_max, step))
        state *= tl.exp(step * own_rate)
        if beta is None:
            update = step * v
        else:
            q *= tl.rsqrt(tl.sum(q * q) + _L2_NORM_EPS) * KEY_SIZE**-0.5
            k *= tl.rsqrt(tl.sum(k * k) + _L2_NORM_EPS)
            strength = maths.sigmoid(tl.load(beta.data + row * beta.stride + head).to(tl.float32))
            update = strength * (v - tl.sum(k[:, None] * state, 0))
        state += k[:, None] * update[None, :]
        result = tl.sum(q[:, None] * state, 0)
        if skip is not None:
            result += tl.load(skip + head).to(tl.float32) * v
        put(out.data + row * out.stride + head * out.head_stride + columns, result, is_column)
        row += 1
    if first < stop:
        tl.store(strip + target * states.stride, state, is_dim[:, None] & is_column[None, :])


def launch_conv(call: CausalConv, outs: Sequence[Tensor], target: Target) -> None:
    (rows, channels), taps, total = call.x.shape, len(call.weight), expr.Input(0)
    tile = target.row_tile(channels, most_columns=512 if target.large_tiles else 64)
    activation = total if call.activation is None else expr.Apply(call.activation, (total,))
    causal_conv(
        (len(call.sequences.sources), tiles(channels, tile.columns)),
        *(matrix(call.x), matrix(call.weight), call.bias),
        *(optional_matrix(call.input_gate), optional_matrix(call.output_gate)),
        *(matrix(call.states), *call.sequences, matrix(outs[0]), rows, len(call.states)),
        ACTIVATION=device_function(activation, 1),
        CHANNELS=channels,
        TAPS=taps,
        AGES=power_of_two(taps - 1),
        **tile.constants,
    )


def launch_scan(call: Scan, outs: Sequence[Tensor], target: Target) -> None:
    (rows, count, value_size), (_, groups, key_size) = call.value.shape, call.key.shape
    keys, columns = power_of_two(key_size), power_of_two(value_size)
    if not target.large_tiles:
        columns = min(columns, _STRIP_ELEMENTS // keys)
    scan(
        (len(call.sequences.sources), count, tiles(value_size, columns)),
        *(heads(call.query), heads(call.key), heads(call.value), matrix(call.dt)),
        *(optional_matrix(call.beta), call.dt_bias, call.rate, call.skip, call.dt_min, call.dt_max),
        *(matrix(call.states), *call.sequences, heads(outs[0]), rows, len(call.states)),
        GROUP=count // groups,
        KEY_SIZE=key_size,
        VALUE_SIZE=value_size,
        KEYS=keys,
        COLUMNS=columns,
        num_warps=1,  # So no warp waits for another at each token.
    )
