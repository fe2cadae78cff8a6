"""Packed experts, for the modules that follow transformers' interface for them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from braze import ops
from braze.llm.models.transformers.trace import run
from braze.runtime.graph import submit_on_host, unobserved

Pack = Callable[[], list[ops.PackedWeight]]

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}


def expert_matrices(module: nn.Module) -> tuple[str, ...]:
    """The names of its two stacks of matrices, if the module holds experts."""
    if not all(hasattr(module, each) for each in ("has_gate", "is_transposed", "_apply_gate")):
        return ()
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def routed_share(module: Any) -> float:
    """How much of a module's experts one token meets, if its config says."""
    count = len(module.down_proj)
    return float(getattr(module.config, "num_experts_per_tok", None) or count) / count


def pack_experts(
    module: Any,
    read_up: Callable[[], Tensor],
    read_down: Callable[[], Tensor],
    format: ops.WeightFormat,
    cached: Callable[[Pack], list[ops.PackedWeight]],
) -> None:
    """Replace the module's `forward`. All its other weights must be loaded."""

    def stack(read: Callable[[], Tensor]) -> Tensor:
        return read().mT if module.is_transposed else read()

    def pack_together() -> list[ops.PackedWeight]:
        experts = ops.pack_experts(stack(read_up), stack(read_down), format)
        return [experts.gate_up, experts.down]

    def pack_each() -> list[ops.PackedWeight]:
        return [ops.pack_weight(x, format) for read in (read_up, read_down) for x in stack(read)]

    operator: Callable[..., object]
    if activation := _plain_activation(module):
        gate_up, down = cached(pack_together)
        experts = ops.Experts(gate_up, down, routed=len(module.down_proj), shared=0)
        operator = partial(_fused, experts, activation)
    else:
        operator = partial(_on_host, partial(_one_by_one, module, cached(pack_each)))

    def forward(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        out = hidden_states.new_empty(hidden_states.shape)
        return run(operator, hidden_states, top_k_index, top_k_weights, out=out)

    module.forward = forward


def _plain_activation(module: Any) -> str | None:
    """Its name, if an expert is nothing but `down(activation(gate) * up)`."""
    if not module.has_gate or module.has_bias or module.has_post_expert_norm:
        return None
    if len(list(module.parameters())) != len(expert_matrices(module)):
        return None
    inner = module.down_proj.shape[1 if module.is_transposed else 2]
    sizes = torch.logspace(-1, 4, 32)  # up to where any clamp would show
    gate = torch.cat((sizes, -sizes))[:, None] * torch.linspace(1, 2, inner)
    up = gate.flip(0, 1)
    result = module._apply_gate(torch.cat((gate, up), dim=1)) / up
    for name, activation in _ACTIVATIONS.items():
        if torch.allclose(result, activation(gate), rtol=1e-5, atol=1e-5):
            return name
    return None


def _fused(
    experts: ops.Experts, activation: str, x: Tensor, ids: Tensor, weights: Tensor, *, out: Tensor
) -> None:
    ops.moe(x, experts, weights, ids, activation=activation, out=out)


def _on_host(work: Callable[..., None], *arguments: Tensor, out: Tensor) -> None:
    submit_on_host("experts", unobserved()(partial(work, *arguments, out)))


def _one_by_one(
    module: Any,
    matrices: list[ops.PackedWeight],
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    out: Tensor,
) -> None:
    names, count = expert_matrices(module), len(matrices) // 2
    out.zero_()
    for expert in sorted(set(ids.flatten().tolist())):
        rows, places = torch.where(ids == expert)
        up_bias, down_bias = (
            getattr(module, f"{name}_bias")[expert] if module.has_bias else None for name in names
        )
        inner = ops.linear(x[rows], matrices[expert], up_bias)
        inner = module._apply_gate(inner) if module.has_gate else module.act_fn(inner)
        result = ops.linear(inner, matrices[count + expert], down_bias)
        if module.has_post_expert_norm:
            result = module._apply_post_expert_norm(result, ids[rows, places])
        out.index_add_(0, rows, result * weights[rows, places, None])
