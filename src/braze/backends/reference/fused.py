"""`expr` programs in plain PyTorch."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from braze import expr
from braze.backends.base.calls import References
from braze.backends.base.fused import Fused, Piece

_NAMED_AS_IN_TORCH = (
    *("add", "sub", "mul", "div", "neg", "abs", "where", "relu"),
    *("eq", "ne", "lt", "le", "gt", "ge", "bitwise_and", "bitwise_or", "bitwise_xor"),
    *("bitwise_not", "floor", "ceil", "round", "trunc", "sqrt", "exp", "expm1", "log", "log1p"),
    *("sin", "cos", "tanh", "sigmoid", "erf"),
)


def loaded(tensor: Tensor) -> Tensor:
    """A tensor as a program sees it, with half precision widened."""
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


EXPR_OPERATORS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in _NAMED_AS_IN_TORCH},
    "constant": partial(torch.tensor, dtype=torch.float32),
    "cast": lambda value, dtype: loaded(value.to(dtype)),
    "maximum": lambda a, b: torch.where((b > a) | b.isnan(), b, a),
    "minimum": lambda a, b: torch.where((b < a) | b.isnan(), b, a),
    "fma": lambda a, b, c: torch.addcmul(c, a, b),
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "sum": partial(torch.sum, dim=-1, keepdim=True),
    "amax": partial(torch.amax, dim=-1, keepdim=True),
    "amin": partial(torch.amin, dim=-1, keepdim=True),
}


def _results(piece: Piece) -> Iterator[Tensor]:
    inputs = [loaded(x if x.stride(-1) else x[..., :1]) for x in piece.tensors]
    for scalar in piece.scalars:
        dtype = torch.float32 if isinstance(scalar, float) else torch.int64
        inputs.append(torch.tensor(scalar, dtype=dtype))
    # A value that is the same along a row is held once, but a sum counts each of its places.
    shape = piece.tensors[0].shape
    operators = EXPR_OPERATORS | {"sum": lambda x: EXPR_OPERATORS["sum"](x.expand(shape))}
    values: list[Tensor] = []
    for step in piece.program.steps:
        values.append(expr.evaluate(step, inputs, operators, values))
    return (values[output] for output in piece.program.outputs)


def fused(call: Fused) -> tuple[Tensor, ...]:
    """Each result broadcasts to its output."""
    return tuple(result for piece in call.pieces for result in _results(piece))


OPERATORS: References = {Fused: fused}
