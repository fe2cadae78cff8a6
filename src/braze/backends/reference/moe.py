"""Operators for mixtures of experts."""

import math

import torch
from torch import Tensor

from braze import expr
from braze.backends.base import calls, expert_calls
from braze.backends.reference import layers
from braze.backends.reference.fused import EXPR_OPERATORS
from braze.backends.reference.layers import widen


def route(call: expert_calls.Route) -> tuple[Tensor, Tensor]:
    """Score, mask the groups that lost, and take the best."""
    logits = widen(call.logits)
    scores = logits.sigmoid() if call.sigmoid else logits.softmax(-1)
    merits = scores if call.bias is None else scores + call.bias
    groups = torch.unflatten(merits, 1, (call.groups, merits.shape[1] // call.groups))
    leaders = groups.gather(-1, _best(groups, 1 if call.bias is None else 2))
    lost = torch.ones_like(groups[..., 0], dtype=torch.bool)
    lost.scatter_(1, _best(leaders.sum(-1), call.top_groups), False)
    ids = _best(groups.masked_fill(lost[..., None], -math.inf).flatten(1), call.top_k)
    weights = scores.gather(1, ids)
    if call.renormalize:
        weights = weights / weights.sum(-1, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny)
    if call.expert_scales is not None:
        weights = weights * call.expert_scales[ids]
    return weights * call.scale, ids


def _best(values: Tensor, count: int) -> Tensor:
    return values.argsort(dim=-1, descending=True, stable=True)[..., :count]


def moe(call: expert_calls.Moe) -> Tensor:
    """One expert at a time, on the tokens that chose it."""
    x = widen(call.x)
    (tokens, hidden), inner = x.shape, call.down.in_features
    gate_up = call.gate_up.unpack().view(2, call.experts, -1, hidden)[:, :, :inner]
    down = call.down.unpack().view(call.experts, -1, inner)[:, :hidden]
    shared = torch.arange(call.experts - call.shared, call.experts, device=x.device)
    local = call.ids - call.first_expert
    local = local.masked_fill((local < 0) | (local >= call.experts - call.shared), -1)
    ids = torch.cat((local, shared.expand(tokens, -1)), 1)
    weights = torch.cat((call.weights.to(x.dtype), x.new_ones(tokens, call.shared)), 1)

    total = torch.zeros_like(x) if call.residual is None else call.residual.to(x.dtype)
    for expert in sorted(set(ids.flatten().tolist()) - {-1}):
        rows, slots = torch.where(ids == expert)
        matrix = gate_up[:, expert].flatten(0, 1)
        first = calls.Linear(
            x[rows], matrix, False, call.norm_gain, call.norm_eps, expr.Input(0), ()
        )
        halves = _biased(layers.linear(first), call.gate_up_bias, expert).tensor_split(2, -1)
        gated = expr.evaluate(call.gate, halves, EXPR_OPERATORS)
        result = _biased(gated @ down[expert].to(x.dtype).T, call.down_bias, expert)
        total = total.index_add(0, rows, result * weights[rows, slots, None])
    return total


def _biased(product: Tensor, bias: Tensor | None, expert: int) -> Tensor:
    return product if bias is None else product + bias[expert].to(product.dtype)


def head_linear(call: expert_calls.HeadLinear) -> Tensor:
    """A batched product over the heads."""
    x = widen(call.x)
    matrices = call.weight.unpack().view(x.shape[1], -1, x.shape[2])[:, : call.out_features]
    return torch.einsum("thi,hoi->tho", x, matrices.to(x.dtype))


def scaled_sum(call: expert_calls.ScaledSum) -> Tensor:
    """Multiply, and add."""
    scaled = widen(call.x) * call.scale
    return scaled if call.residual is None else scaled + call.residual


OPERATORS: calls.References = {
    expert_calls.Route: route,
    expert_calls.Moe: moe,
    expert_calls.HeadLinear: head_linear,
    expert_calls.ScaledSum: scaled_sum,
}
