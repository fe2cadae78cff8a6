"""Sampling with no sort. Each filter sets a floor under the weights, found by a search."""

from collections.abc import Sequence
from functools import partial

import triton
import triton.language as tl
from torch import Tensor

from braze.backends.base import calls
from braze.backends.triton.launch import kernel, matrix
from braze.backends.triton.target import Target, power_of_two

# Weights lie between 0 and 1, where floats order as their low 30 bits do.
_WEIGHT_BITS = tl.constexpr(30)


@triton.jit
def _logits(row, ids, size):
    """`row` holds the address of the logits and then, if there are any, of the allowed bits."""
    logits = tl.load(row[0] + ids, ids < size, other=0).to(tl.float32)
    if len(row) > 1:
        words = tl.load(row[1] + (ids >> 5), ids < size, other=0)
        logits = tl.where((words >> (ids & 31)) & 1 != 0, logits, logits - float("inf"))
    return logits


@triton.jit
def _weights(row, ids, size, largest, temperature):
    logits = _logits(row, ids, size)
    return tl.where(ids < size, tl.exp((logits - largest) / temperature), 0)


@triton.jit
def _mass(row, size, largest, temperature, floor, BLOCK: tl.constexpr):
    sums = tl.full((BLOCK,), 0, tl.float32)
    for first in range(0, size, BLOCK):
        weights = _weights(row, first + tl.arange(0, BLOCK), size, largest, temperature)
        sums += tl.where(weights >= floor, weights, 0)
    return tl.sum(sums)


@triton.jit
def _highest_floor(
    row,
    size,
    largest,
    temperature,
    wanted,
    BY_MASS: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """The highest floor that keeps `wanted` tokens, or that much mass: `BITS` of it a pass."""
    digits = tl.arange(0, 1 << BITS)
    bits = tl.full((), 0, tl.int32)
    for done in range(0, _WEIGHT_BITS, BITS):
        trials = bits + (digits << _WEIGHT_BITS - BITS - done)
        floors = trials.to(tl.float32, bitcast=True)[:, None]
        kept = tl.full((1 << BITS, BLOCK), 0, tl.float32)
        for first in range(0, size, BLOCK):
            ids = first + tl.arange(0, BLOCK)[None, :]
            weights = _weights(row, ids, size, largest, temperature)
            kept += tl.where(weights >= floors, weights if BY_MASS else 1.0, 0.0)
        bits = tl.max(tl.where(tl.sum(kept, 1) >= wanted, trials, bits))
    return tl.minimum(bits.to(tl.float32, bitcast=True), 1.0)


# A row with penalties is drawn again by itself, from its place in these.
@partial(
    kernel,
    unaligned=("temperatures", "top_ks", "top_ps", "min_ps", "uniforms", "allowed", "out"),
)
def sample(
    logits,
    temperatures,
    top_ks,
    top_ps,
    min_ps,
    uniforms,
    allowed,
    n_allowed_stride,
    out,
    size,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    number, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    row = (logits.data + number * logits.stride,)
    if allowed is not None:
        row = row[0], allowed + number * n_allowed_stride  # type: ignore[assignment]
    peaks, peak_ids = tl.full((BLOCK,), -float("inf"), tl.float32), tl.full((BLOCK,), 0, tl.int32)
    for first in range(0, size, BLOCK):
        values = _logits(row, first + lanes, size)
        values = tl.where(values == values, values, float("inf"))
        is_higher = (first + lanes < size) & (values > peaks)
        peaks = tl.where(is_higher, values, peaks)
        peak_ids = tl.where(is_higher, first + lanes, peak_ids)
    largest = tl.max(peaks)
    token = tl.min(tl.where(peaks == largest, peak_ids, size))

    temperature = tl.load(temperatures + number).to(tl.float32)
    if tl.abs(largest) == float("inf"):
        token = tl.full((), -1, tl.int32)
    elif temperature != 0:
        floor = tl.full((), 0, tl.float32)
        top_k, top_p = tl.load(top_ks + number), tl.load(top_ps + number).to(tl.float32)
        if (top_k > 0) & (top_k < size):
            floor = _highest_floor(row, size, largest, temperature, top_k, False, BITS, BLOCK)
        if top_p < 1:
            nucleus = top_p * _mass(row, size, largest, temperature, floor, BLOCK)
            found = _highest_floor(row, size, largest, temperature, nucleus, True, BITS, BLOCK)
            floor = tl.maximum(floor, found)
        floor = tl.maximum(floor, tl.load(min_ps + number).to(tl.float32))

        mass = _mass(row, size, largest, temperature, floor, BLOCK)
        remaining = tl.load(uniforms + number).to(tl.float32) * mass
        # The draw is the last kept token with no more than `remaining` of mass before it.
        first = tl.full((), 0, tl.int32)
        while (first < size) & (remaining >= 0):
            weights = _weights(row, first + lanes, size, largest, temperature)
            weights = tl.where(weights >= floor, weights, 0)
            is_reached = (weights > 0) & (tl.cumsum(weights, 0) - weights <= remaining)
            last = tl.max(tl.where(is_reached, first + lanes, -1))
            token = tl.where(last < 0, token, last)
            remaining -= tl.sum(weights)
            first += BLOCK
    tl.store(out + number, token)


def launch(call: calls.Sample, outs: Sequence[Tensor], target: Target) -> None:
    rows, size = call.logits.shape
    block = min(power_of_two(size), 4096)
    sample(
        (rows,),
        *(matrix(call.logits), call.temperature, call.top_k, call.top_p, call.min_p, call.uniform),
        *(call.allowed, 0 if call.allowed is None else call.allowed.stride(0), outs[0], size),
        BITS=6 if target.large_tiles else 3,
        BLOCK=block,
        num_warps=target.warps(block // 8),
    )
