"""The short convolution and the scans, one sequence at a time. No gradient enters a page."""

from collections.abc import Iterator
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from braze.backends.base.calls import References
from braze.backends.base.recurrent_calls import L2_NORM_EPS, CausalConv, Scan
from braze.backends.reference.fused import EXPR_OPERATORS
from braze.backends.reference.layers import widen


def _sequences(call: CausalConv | Scan) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """For each sequence with tokens: its rows, a copy of its first state, and its target."""
    starts, sources, targets = (each.tolist() for each in call.sequences)
    states = call.states.detach()
    for (start, stop), source, target in zip(pairwise(starts), sources, targets, strict=True):
        if stop > start:
            first = states[source].clone() if source >= 0 else torch.zeros_like(states[target])
            yield slice(start, stop), first, states[target]


def causal_conv(call: CausalConv) -> Tensor:
    """Put the state before the inputs, and slide the taps over both."""
    x = widen(call.x) if call.input_gate is None else widen(call.x) * call.input_gate
    results = [x[:0]]
    for rows, state, target in _sequences(call):
        window = torch.cat((state, x[rows]))
        results.append((window.unfold(0, len(call.weight), 1) * call.weight.T).sum(-1))
        target.copy_(window[len(window) - len(state) :].detach())
    result = torch.cat(results) if call.bias is None else torch.cat(results) + call.bias
    if call.activation is not None:
        result = EXPR_OPERATORS[call.activation](result)
    return result if call.output_gate is None else result * call.output_gate


def scan(call: Scan) -> Tensor:
    """One token at a time."""
    value = widen(call.value)
    group = value.shape[1] // call.key.shape[1]
    query, key = (widen(each).repeat_interleave(group, 1) for each in (call.query, call.key))
    step = F.softplus(widen(call.dt) + call.dt_bias).clamp(call.dt_min, call.dt_max)[..., None]
    decay = torch.exp(step * call.rate[:, None])
    if call.beta is not None:
        query, key = _unit(query) * key.shape[2] ** -0.5, _unit(key)
    results = [value[:0]]
    for rows, first, target in _sequences(call):
        state = first
        for row in range(rows.start, rows.stop):
            state = state * decay[row, :, None]
            if call.beta is None:
                update = step[row] * value[row]
            else:
                recalled = (key[row, :, :, None] * state).sum(1)
                update = widen(call.beta[row, :, None]).sigmoid() * (value[row] - recalled)
            state = state + key[row, :, :, None] * update[:, None]
            results.append((query[row, :, :, None] * state).sum(1)[None])
        target.copy_(state.detach())
    result = torch.cat(results)
    return result if call.skip is None else result + call.skip[:, None] * value


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + L2_NORM_EPS)


OPERATORS: References = {CausalConv: causal_conv, Scan: scan}
