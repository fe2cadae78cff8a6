"""Sparse convolution for training: Braze's kernel forward, and PyTorch's operators backward.

Autograd through gather and scatter would keep every tap's gathered rows. This keeps the input.
"""

from typing import Any

import torch
from torch import Tensor

from braze.backends.reference.layers import widen
from braze.ops.sparse import sparse_conv


class SparseConvFunction(torch.autograd.Function):
    """`apply(x, weight, neighbours, bias)` is `sparse_conv` of the same."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, neighbours: Tensor, bias: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(x, weight, neighbours)
        return sparse_conv(x, weight, neighbours, bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, neighbours = ctx.saved_tensors
        wants_x, wants_weight, _, wants_bias = ctx.needs_input_grad
        grad = widen(grads[0]).contiguous()
        grad_x, grad_taps = grad.new_zeros(x.shape) if wants_x else None, []
        for linked, matrix in zip(neighbours, weight.to(grad.dtype).unbind(1), strict=True):
            sites = (linked >= 0).nonzero()[:, 0]
            rows, part = linked.index_select(0, sites).long(), grad.index_select(0, sites)
            if grad_x is not None:
                grad_x.index_add_(0, rows, (part @ matrix).to(grad.dtype))
            if wants_weight:
                grad_taps.append(part.T @ x.index_select(0, rows).to(grad.dtype))
        grad_weight = torch.stack(grad_taps, 1) if wants_weight else None
        return grad_x, grad_weight, None, grad.sum(0) if wants_bias else None
