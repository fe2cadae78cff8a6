"""Sampling with no sort: top-k and top-p are floors under the weights, found by bisection."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from braze.backends.base import calls
from braze.backends.cpu.arguments import Workspace
from braze.backends.cpu.language import (
    Array,
    Kernel,
    Lanes,
    Value,
    Var,
    concat,
    constant,
    maximum,
    minimum,
    where,
)
from braze.backends.cpu.language.maths import LOG2_E, exp2_nonpositive
from braze.backends.cpu.launch import kernel

# The draw adds up this many weights at a time, and then walks the run that holds its token.
_RUN = 64


def launch(call: calls.Sample, outs: Sequence[Tensor]) -> None:
    vocabulary = call.logits.shape[1]
    weights = Workspace(torch.float32, (1, vocabulary + -vocabulary % _RUN), per_thread=True)
    filters = call.temperature, call.top_k, call.top_p, call.min_p
    sample(call.logits, *filters, call.uniform, call.allowed, outs[0], weights)


@kernel
def sample(
    k: Kernel,
    logits: Array,
    temperature: Array,
    top_k: Array,
    top_p: Array,
    min_p: Array,
    uniform: Array,
    allowed: Array | None,
    out: Array,
    workspace: Array,
) -> None:
    """Draw one token for each row. A token's weight is its probability over the largest."""
    vocabulary, padded, weights = logits.size(1), workspace.size(1), workspace.at(k.thread)
    with k.parallel(logits.size(0), dynamic=True) as row:

        def score(i: Lanes) -> Value:
            logit = logits[row, i]
            if allowed is None:
                return logit
            return where(_bits(allowed.at(row), i) != 0, logit, logit - math.inf)

        best = k.max(vocabulary, lambda i: where(score(i).is_nan(), math.inf, score(i)))
        is_void = abs(best) == math.inf
        # Below this the inverse would overflow, and only the best token has any weight anyway.
        is_greedy = temperature[row] < 1e-30
        with k.when(is_void | is_greedy):
            out[row] = where(is_void, -1, _first_equal(k, vocabulary, score, best))
        with k.when(~is_void & ~is_greedy):
            sharpness = LOG2_E / temperature[row]
            weights[Lanes(padded - _RUN, _RUN)] = 0.0
            for i in k.vectors(vocabulary):
                weights[i] = exp2_nonpositive((score(i) - best) * sharpness)

            def total(floor: Value, of: Callable[[Value], Value | float] = lambda w: w) -> Value:
                return k.sum(padded, lambda i: where(weights[i] >= floor, of(weights[i]), 0.0))

            floor = Var(0.0)
            with k.when((top_k[row] > 0) & (top_k[row] < vocabulary)):
                _raise_floor(k, floor, lambda trial: total(trial, lambda _: 1.0) >= top_k[row])
            with k.when(top_p[row] < 1.0):
                nucleus = top_p[row] * total(floor.value)
                _raise_floor(k, floor, lambda trial: total(trial) >= nucleus)
            floor.value = maximum(floor.value, min_p[row])
            out[row] = _draw(k, weights, padded, floor.value, uniform[row] * total(floor.value))


def _bits(words: Array, i: Lanes) -> Value:
    """Each lane's bit of `words`. Lanes start at a multiple of their count, a power of two."""
    width, parts = min(i.count, 32), []
    for offset in range(0, i.count, width):
        first = (i + offset).indices[0]
        word = words[minimum(first >> 5, words.size(0) - 1)]  # A tail may reach past the last.
        parts.append((word >> (first & 31)) >> constant(range(width), torch.int32) & 1)
    return concat(parts)


def _first_equal(k: Kernel, count: Value, score: Callable[[Lanes], Value], best: Value) -> Value:
    """The first index whose score is `best`."""
    none = count.to(torch.int32)
    return k.reduce(count, lambda i: where(score(i) == best, i.indices, none), minimum, none)


def _raise_floor(k: Kernel, floor: Var, keeps_enough: Callable[[Value], Value]) -> None:
    """Raise `floor` as far as `keeps_enough` allows. Positive floats sort like their bits."""
    low, high = Var(floor.value.view(torch.int32)), Var(0x3F800001)  # Just above 1.
    with k.repeat(lambda: high.value - low.value > 1):
        middle = ((low.value + high.value) >> 1).to(torch.int32)
        enough = keeps_enough(middle.view(torch.float32))
        low.value = where(enough, middle, low.value)
        high.value = where(enough, high.value, middle)
    floor.value = low.value.view(torch.float32)


def _draw(k: Kernel, weights: Array, count: Value, floor: Value, goal: Value) -> Value:
    """The first kept token at which the running weight passes `goal`, or else the last kept."""
    chosen, left = Var(0), Var(goal)

    def walk(first: Value | int, stop: Value, step: int) -> None:
        """Stop in the piece of `step` tokens that holds the goal, with `left` from its start."""
        remaining = Var(left.value)
        index = Var(first)
        with k.repeat(lambda: (index.value < stop) & (remaining.value >= 0.0)):
            piece = weights[Lanes(index.value, step)]
            weight = where(piece >= floor, piece, 0.0).sum()
            chosen.value = where(weight > 0.0, index.value, chosen.value)
            left.value = where(weight > 0.0, remaining.value, left.value)
            remaining.value -= weight
            index.value += step

    walk(0, count, _RUN)
    walk(chosen.value, chosen.value + _RUN, 1)
    return chosen.value
