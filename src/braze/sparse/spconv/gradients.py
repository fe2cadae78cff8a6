"""Sparse convolution for training: the forward pass and the input's gradient run on Braze's kernel.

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
        links = [_links(linked) for linked in neighbours]
        grad_x = _input_gradient(grad, weight.to(grad.dtype), links, len(x)) if wants_x else None
        grad_weight = None
        if wants_weight:
            wide = x.to(grad.dtype)
            taps = [grad.index_select(0, n).T @ wide.index_select(0, rows) for n, rows in links]
            grad_weight = torch.stack(taps, 1)
        return grad_x, grad_weight, None, grad.sum(0) if wants_bias else None


def _links(linked: Tensor) -> tuple[Tensor, Tensor]:
    """The sites that have a neighbour at one tap, and those neighbours."""
    sites = (linked >= 0).nonzero()[:, 0]
    return sites, linked.index_select(0, sites).long()


def _input_gradient(
    grad: Tensor, weight: Tensor, links: list[tuple[Tensor, Tensor]], voxels: int
) -> Tensor:
    """A convolution along the links turned round, if no two sites read one row at one tap."""
    turned = grad.new_full((len(links), voxels), -1, dtype=torch.int32)
    for readers, (sites, rows) in zip(turned, links, strict=True):
        readers.scatter_(0, rows, sites.int())
    if (turned >= 0).sum() == sum(len(sites) for sites, _ in links):
        result: Tensor = SparseConvFunction.apply(grad, weight.transpose(0, 2), turned, None)  # type: ignore[no-untyped-call]
        return result
    result = grad.new_zeros(voxels, weight.shape[2])
    for matrix, (sites, rows) in zip(weight.unbind(1), links, strict=True):
        result.index_add_(0, rows, (grad.index_select(0, sites) @ matrix).to(grad.dtype))
    return result
