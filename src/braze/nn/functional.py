"""`F.linear` with a packed weight, under autocast, autograd and tracing."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from braze import ops
from braze.runtime.tracing import is_tracing, is_transforming

if TYPE_CHECKING:
    from braze.nn.weight import PackedTensor


def packed_linear(x: Tensor, weight: "PackedTensor", bias: Tensor | None) -> Tensor:
    """`x @ weight.T + bias`, with every gradient that `F.linear` would give."""
    if torch._C._is_any_autocast_enabled():
        x, bias = _autocast(x), None if bias is None else _autocast(bias)
    if is_tracing():  # Tracers know the parameter, not the packed weight inside it.
        return ops.linear(x, weight, bias)
    if is_transforming():
        return ops.linear(x, _Unpack.apply(weight), bias)  # type: ignore[no-untyped-call]
    if not (torch.is_grad_enabled() and weight.requires_grad):
        return ops.linear(x, weight.packed, bias)
    if x.requires_grad or (bias is not None and bias.requires_grad):
        return ops.linear(x, _Unpack.apply(weight), bias)  # type: ignore[no-untyped-call]
    return _WeightOnlyGradient.apply(x, weight, bias)  # type: ignore[no-any-return,no-untyped-call]


def _autocast(tensor: Tensor) -> Tensor:
    device = tensor.device.type
    is_eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    if is_eligible and torch.is_autocast_enabled(device):
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor


class _Unpack(torch.autograd.Function):
    """The matrix in float32, as the reference reads it, whatever dtype the weight claims."""

    generate_vmap_rule = True

    @staticmethod
    def forward(weight: "PackedTensor") -> Tensor:
        return weight.packed.unpack()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.dtype = output.dtype

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor) -> Tensor:
        return tangent.to(ctx.dtype)


class _WeightOnlyGradient(torch.autograd.Function):
    """When nothing else needs a gradient, the product can still run in the quantised kernel."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: "PackedTensor", bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x.clone() if x.is_inference() else x)
        return ops.linear(x, weight.packed, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None]:
        (x,) = ctx.saved_tensors
        return None, torch.einsum("...o,...i->oi", grad, x), None
