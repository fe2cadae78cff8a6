"""Elementwise operators, each as an expression that rounds where PyTorch's kernel does.

A rule takes a sketch and then the operator's own arguments. Its result is cast for it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from braze.expr import Apply, Cast, Constant, Expr
from braze.fusion.rules.sketch import DTYPES, HALVES, Arg, Argument, Sketch, require

Rule = Callable[..., Expr | None]

ZERO, ONE = Constant(0.0), Constant(1.0)


def apply(operator: str, *operands: Expr) -> Expr:
    return Apply(operator, operands)


def _floating(s: Sketch, input: Arg) -> Expr:
    require(s.dtype.is_floating_point)
    return s.value(input)


def _function(name: str, s: Sketch, input: Arg) -> Expr:
    return apply(name, _floating(s, input))


def _rounding(name: str, s: Sketch, input: Arg) -> Expr:
    return apply(name, s.value(input)) if s.dtype.is_floating_point else s.value(input)


def _signed(name: str, s: Sketch, input: Arg) -> Expr:
    require(s.dtype.is_signed)
    return apply(name, s.value(input))


def _binary(name: str, s: Sketch, input: Argument, other: Argument) -> Expr:
    if s.dtype == torch.bool:
        name = {"add": "bitwise_or", "maximum": "bitwise_or"}.get(name, name)
        name = {"mul": "bitwise_and", "minimum": "bitwise_and"}.get(name, name)
    return apply(name, s.value(input), s.value(other))


def _sum(name: str, s: Sketch, input: Argument, other: Argument, *, alpha: float = 1) -> Expr:
    if alpha == 1:
        return _binary(name, s, input, other)
    require(s.dtype == torch.float32)
    a, b = s.value(input), s.value(other)
    return apply("fma", b, s.value(alpha if name == "add" else -alpha), a)


def _product(name: str, s: Sketch, input: Arg, other: Argument, rounding_mode: None = None) -> Expr:
    """In half precision, a second operand with one element is not rounded first."""
    require(rounding_mode is None and isinstance(input, Arg))
    if s.dtype not in HALVES:
        return _binary(name, s, input, other)
    is_single = not isinstance(other, Arg) or other.layout.nbytes == other.dtype.itemsize
    return apply(name, s.value(input), s.value(other, torch.float32 if is_single else None))


def _reverse_divide(s: Sketch, input: Arg, other: float) -> Expr:
    return Cast(ONE / _floating(s, input), s.dtype) * s.unrounded(other)


def _compare(name: str, s: Sketch, input: Arg, other: Argument) -> Expr:
    stand_ins: list[Any] = [
        torch.empty((1,) * bool(x.shape), dtype=x.dtype) if isinstance(x, Arg) else x
        for x in (input, other)
    ]
    dtype = torch.result_type(*stand_ins)
    require(dtype in DTYPES)
    return apply(name, s.value(input, dtype), s.value(other, dtype))


def _logical(name: str, s: Sketch, *inputs: Arg) -> Expr:
    return apply(name, *(s.value(each) for each in inputs))


def _where(s: Sketch, condition: Arg, input: Argument, other: Argument) -> Expr:
    require(condition.dtype == torch.bool)
    return apply("where", s.value(condition, torch.bool), s.value(input), s.value(other))


def _masked_fill(s: Sketch, input: Arg, mask: Arg, value: Argument) -> Expr:
    # A tensor's value may overflow the dtype, which is an error.
    require(not isinstance(value, Arg) or value.dtype == s.dtype)
    return _where(s, mask, value, input)


def _clamp(s: Sketch, input: Arg, min: Argument | None = None, max: Argument | None = None) -> Expr:
    require(s.dtype != torch.bool)
    result = s.value(input)
    for name, limit in (("maximum", min), ("minimum", max)):
        result = result if limit is None else apply(name, result, s.value(limit))
    return result


def _power(s: Sketch, input: Arg, exponent: float) -> Expr:
    require(isinstance(input, Arg) and not isinstance(exponent, Arg) and s.dtype != torch.bool)
    x = s.value(input)
    powers = {1.0: x, 2.0: x * x}
    if s.dtype != torch.float16:
        powers[3.0] = Cast(x * x, s.dtype) * x
    if s.dtype == torch.float32:
        root = apply("sqrt", x)
        powers |= {0.5: root, -0.5: ONE / root, -1.0: ONE / x, -2.0: ONE / (x * x)}
    require(exponent in powers, "this exponent is not supported")
    return powers[exponent]


def _sign(s: Sketch, input: Arg) -> Expr:
    x = _floating(s, input)
    above, below = (Cast(apply(name, x, ZERO), torch.float32) for name in ("gt", "lt"))
    return above - below


def _gelu(s: Sketch, input: Arg, approximate: str = "none") -> Expr:
    return _function("gelu_tanh" if approximate == "tanh" else "gelu", s, input)


def _leaky_relu(s: Sketch, input: Arg, negative_slope: float = 0.01) -> Expr:
    x = _floating(s, input)
    return apply("where", apply("gt", x, ZERO), x, x * s.unrounded(negative_slope))


def _elu(s: Sketch, input: Arg, alpha: float = 1.0) -> Expr:
    x = _floating(s, input)
    return apply("where", apply("gt", x, ZERO), x, apply("expm1", x) * s.unrounded(alpha))


def _softplus(s: Sketch, input: Arg, beta: float = 1.0, threshold: float = 20.0) -> Expr:
    x, slope = _floating(s, input), s.unrounded(beta)
    smooth = apply("log1p", apply("exp", x * slope)) / slope
    return apply("where", apply("gt", x * slope, s.unrounded(threshold)), x, smooth)


def _mish(s: Sketch, input: Arg) -> Expr:
    x = _floating(s, input)
    return x * apply("tanh", apply("log1p", apply("exp", x)))


def _ramp(s: Sketch, input: Arg) -> Expr:
    shifted = _floating(s, input) + Constant(3.0)
    return apply("minimum", apply("maximum", shifted, ZERO), Constant(6.0))


def _convert(s: Sketch, input: Arg, *_: Any, **__: Any) -> Expr:
    """The dtype and layout that PyTorch gave the result say all that the arguments did."""
    s.shape = input.shape
    return s.value(input)


def _batch_norm(
    s: Sketch,
    input: Arg,
    running_mean: Arg,
    running_var: Arg,
    weight: Arg | None = None,
    bias: Arg | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Expr:
    s.shape, ones = input.shape, (1,) * (len(input.shape) - 2)

    def per_channel(each: Arg | None, otherwise: Expr) -> Expr:
        if each is None:
            return otherwise
        require(each.shape == input.shape[1:2])
        layout = each.layout
        s.layouts[each.number] = layout._replace(
            shape=layout.shape + ones, strides=layout.strides + ones
        )
        return s.value(each, torch.float32)

    require(not training and s.dtype == torch.float32)
    deviation = apply("sqrt", per_channel(running_var, ONE) + s.unrounded(eps))
    scale = ONE / deviation * per_channel(weight, ONE)
    shift = per_channel(bias, ZERO) - per_channel(running_mean, ZERO) * scale
    return apply("fma", s.value(input), scale, shift)


def _cat(s: Sketch, tensors: Sequence[Arg], dim: int = 0) -> None:
    rank = len(tensors[0].shape)
    require(len(tensors) <= 8 and all(len(each.shape) == rank for each in tensors))
    dim %= rank
    sides = {(each.shape[:dim], each.shape[dim + 1 :]) for each in tensors}
    require(len(sides) == 1)
    before, after = sides.pop()
    s.kind, s.dims = "cat", (dim,)
    s.shape = (*before, sum(each.shape[dim] for each in tensors), *after)


_FUNCTIONS = "exp expm1 log log1p sin cos tanh sigmoid erf sqrt silu"

RULES: dict[str, Rule] = {
    **{name: partial(_function, name) for name in _FUNCTIONS.split()},
    **{name: partial(_rounding, name) for name in ("floor", "ceil", "round", "trunc")},
    **{name: partial(_signed, name) for name in ("neg", "abs")},
    **{name: partial(_sum, name) for name in ("add", "sub")},
    **{name: partial(_product, name) for name in ("mul", "div")},
    **{name: partial(_binary, name) for name in ("maximum", "minimum")},
    **{name: partial(_compare, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{
        f"{family}_{name}": partial(_logical, f"bitwise_{name}")
        for family in ("bitwise", "logical")
        for name in ("and", "or", "xor", "not")
    },
    **dict.fromkeys(("to", "clone", "contiguous"), _convert),
    "rsub": lambda s, input, other: _binary("sub", s, other, input),
    "rdiv": _reverse_divide,
    "reciprocal": lambda s, input: ONE / _floating(s, input),
    "rsqrt": lambda s, input: ONE / _function("sqrt", s, input),
    "square": lambda s, input: _power(s, input, 2),
    "pow": _power,
    "sign": _sign,
    "isnan": lambda s, input: _compare("ne", s, input, input),
    "where": _where,
    "masked_fill": _masked_fill,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda s, input, max: _clamp(s, input, None, max),
    "hardtanh": lambda s, input, min_val=-1.0, max_val=1.0: _clamp(s, input, min_val, max_val),
    "relu": lambda s, input: apply("maximum", s.value(input), Cast(ZERO, s.dtype)),
    "relu6": lambda s, input: _clamp(s, input, 0, 6),
    "hardsigmoid": lambda s, input: _ramp(s, input) / Constant(6.0),
    "hardswish": lambda s, input: s.value(input) * _ramp(s, input) / Constant(6.0),
    "gelu": _gelu,
    "leaky_relu": _leaky_relu,
    "elu": _elu,
    "softplus": _softplus,
    "mish": _mish,
    "batch_norm": _batch_norm,
    "cat": _cat,
}
