"""What each operator of an `expr` program is in the kernel language."""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch

from braze import expr
from braze.backends.cpu.language import Value, constant, fma, maths, maximum, minimum, where
from braze.backends.cpu.language.storage import rounded


def _keeping_nan(pick: Callable[[Value, Value], Value], a: Value, b: Value) -> Value:
    return where(b.is_nan(), b, pick(a, b)) if b.dtype.is_floating_point else pick(a, b)


def _cast(value: Value, dtype: torch.dtype) -> Value:
    if dtype in (torch.float16, torch.bfloat16):
        return rounded(value, dtype)
    if dtype.is_floating_point or dtype == torch.bool or not value.dtype.is_floating_point:
        return value.to(dtype)
    # LLVM leaves floats out of range undefined. These are the results of PyTorch on x86.
    through = torch.int64 if dtype in (torch.int64, torch.uint8) else torch.int32
    lowest = torch.iinfo(through).min
    return where(abs(value) < -float(lowest), value.to(through), lowest).to(dtype)


OPERATORS: dict[str, Callable[..., Value]] = {
    **{
        name: getattr(operator, name)
        for name in ("add", "sub", "mul", "neg", "abs", "eq", "ne", "lt", "le", "gt", "ge")
    },
    **{
        name: getattr(maths, name)
        for name in (
            *expr.ACTIVATIONS,
            *("exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "sigmoid", "erf"),
        )
    },
    **{name: partial(maths.whole, direction=name) for name in ("floor", "ceil", "trunc")},
    "round": partial(maths.whole, direction="rint"),
    "constant": partial(constant, dtype=torch.float32),
    "cast": _cast,
    "div": operator.truediv,
    "fma": fma,
    "sqrt": Value.sqrt,
    "where": where,
    "maximum": partial(_keeping_nan, maximum),
    "minimum": partial(_keeping_nan, minimum),
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_not": operator.invert,
}


def lower(
    program: expr.Expr,
    inputs: Sequence[Value],
    steps: Sequence[Value] | Mapping[int, Value] = (),
) -> Value:
    """Write the code of `program`."""
    return expr.evaluate(program, inputs, OPERATORS, steps)
