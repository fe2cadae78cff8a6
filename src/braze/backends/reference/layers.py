"""Linear, embedding, norms and rotary."""

import torch
import torch.nn.functional as F
from torch import Tensor

from braze import expr
from braze.backends.base import PackedWeight, calls
from braze.backends.reference.fused import EXPR_OPERATORS, loaded


def widen(tensor: Tensor) -> Tensor:
    """Half precision is for storage only."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _matrix(weight: Tensor | PackedWeight) -> Tensor:
    return weight.unpack() if isinstance(weight, PackedWeight) else weight


def _unit_rms(x: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def linear(call: calls.Linear) -> Tensor:
    """Quantised weights are widened; the input is never quantised."""
    x = widen(call.x)
    if call.norm_gain is not None:
        x = _unit_rms(x, call.norm_eps) * call.norm_gain.to(x.dtype)
    product = F.linear(x, _matrix(call.weight).to(x.dtype))
    products = product.tensor_split(2 if call.gated else 1, dim=-1)
    return expr.evaluate(call.epilogue, [*products, *map(loaded, call.operands)], EXPR_OPERATORS)


def embedding(call: calls.Embedding) -> Tensor:
    """Pick rows."""
    return _matrix(call.table).index_select(0, call.ids)


def norm(call: calls.Norm) -> Tensor | tuple[Tensor, Tensor]:
    """The sum is rounded to the input's dtype first, as a separate addition would round it."""
    total = call.x if call.residual is None else (widen(call.x) + call.residual).to(call.x.dtype)
    x = widen(total)
    x = _unit_rms(x - x.mean(-1, keepdim=True) if call.centred else x, call.eps)
    if call.gain is not None:
        x = x * call.gain
    if call.bias is not None:
        x = x + call.bias
    return x if call.residual is None else (x, total)


def rotary(call: calls.Rotary) -> Tensor:
    """Turn the first pairs of each head; values past the tables' width stay as they are."""
    pairs = call.cos.shape[1]
    cos, sin = (table.index_select(0, call.positions)[:, None] for table in (call.cos, call.sin))
    x = widen(call.x)
    turning, rest = x[..., : 2 * pairs], x[..., 2 * pairs :]
    axis, shape = (-1, (pairs, 2)) if call.interleaved else (-2, (2, pairs))
    first, second = torch.unflatten(turning, -1, shape).unbind(axis)
    turned = torch.stack((first * cos - second * sin, second * cos + first * sin), axis)
    return torch.cat((turned.flatten(-2), rest), -1)
