"""Choosing each token's experts."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from braze.backends.base import expert_calls
from braze.backends.cpu.language import Array, Kernel, Value, Var, constant, maximum, minimum, where
from braze.backends.cpu.language.maths import exp
from braze.backends.cpu.launch import kernel

_FLOAT = torch.finfo(torch.float32)


def launch(call: expert_calls.Route, outs: Sequence[Tensor]) -> None:
    route(
        call.logits,
        call.bias,
        call.scale,
        call.expert_scales,
        *outs,
        target=None,
        experts=call.logits.shape[1],
        groups=call.groups,
        top_groups=call.top_groups,
        sigmoid=call.sigmoid,
        renormalize=call.renormalize,
    )


@kernel
def route(
    k: Kernel,
    logits: Array,
    bias: Array | None,
    scale: Value,
    expert_scales: Array | None,
    weights: Array,
    ids: Array,
    *,
    experts: int,
    groups: int,
    top_groups: int,
    sigmoid: bool,
    renormalize: bool,
) -> None:
    """Experts are chosen by merit, which is their score plus `bias`, and weighed by score."""
    scores, merits, chosen = (k.scratch(torch.float32, experts) for _ in range(3))
    with k.parallel(logits.size(0)) as token:
        _score(k, logits.at(token), scores, experts, sigmoid)
        for i in k.vectors(experts):
            # Every merit starts finite, so none ties with one that has been struck out.
            merits[i] = maximum(_FLOAT.min, scores[i] if bias is None else scores[i] + bias[i])
        if top_groups < groups:
            by_group = merits.view(torch.float32, groups, experts // groups)
            _keep_best_groups(k, by_group, groups, experts // groups, top_groups, bias is not None)

        total = Var(0.0)
        with k.loop(ids.size(1)) as slot:
            expert, _ = _take_best(k, merits, experts)
            ids[token, slot], score = expert, scores[expert]
            chosen[slot] = score if expert_scales is None else score * expert_scales[expert]
            total.value += score
        divisor = maximum(total.value, _FLOAT.tiny) if renormalize else 1.0
        with k.loop(ids.size(1)) as slot:
            weights[token, slot] = chosen[slot] / divisor * scale


def _score(k: Kernel, logits: Array, scores: Array, experts: int, sigmoid: bool) -> None:
    if sigmoid:
        for i in k.vectors(experts):
            scores[i] = 1.0 / (1.0 + exp(-logits[i]))
        return
    largest = k.max(experts, logits.__getitem__)
    for i in k.vectors(experts):
        scores[i] = exp(logits[i] - largest)
    total = k.sum(experts, scores.__getitem__)
    for i in k.vectors(experts):
        scores[i] /= total


def _take_best(k: Kernel, values: Array, count: int) -> tuple[Value, Value]:
    """Strike out the first of the largest values; return its index, and what it was."""
    best, last = k.max(count, values.__getitem__), constant(count - 1, torch.int32)
    index = k.reduce(count, lambda i: where(values[i] == best, i.indices, last), minimum, last)
    values[index] = -math.inf
    return index, best


def _keep_best_groups(
    k: Kernel, merits: Array, groups: int, size: int, keep: int, by_best_two: bool
) -> None:
    """Strike out all experts of `merits` [groups, size] but those of the best `keep` groups."""
    standings = k.scratch(torch.float32, groups)
    with k.loop(groups) as group:
        members = merits.at(group)
        leader, best = _take_best(k, members, size)
        second = k.max(size, members.__getitem__) if by_best_two and size > 1 else 0.0
        members[leader], standings[group] = best, maximum(_FLOAT.min, best + second)
    with k.loop(keep):
        _take_best(k, standings, groups)
    with k.loop(groups) as group, k.when(standings[group] > -math.inf):
        for i in k.vectors(size):
            merits[group, i] = -math.inf
