"""Expression trees. They are immutable, and their `repr` identifies them in a kernel's key.

Values are booleans, integers or float32 (float64 only by a cast, for arithmetic and sums): half
precision widens on load. The operands of an operator share one dtype, and nothing is reordered or
rounded unless the expression says so.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch

T = TypeVar("T")

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu")


@dataclass(frozen=True)
class Expr:
    """A value computed element by element."""

    def __add__(self, other: "Expr") -> "Expr":
        return Apply("add", (self, other))

    def __sub__(self, other: "Expr") -> "Expr":
        return Apply("sub", (self, other))

    def __mul__(self, other: "Expr") -> "Expr":
        return Apply("mul", (self, other))

    def __truediv__(self, other: "Expr") -> "Expr":
        return Apply("div", (self, other))


@dataclass(frozen=True)
class Input(Expr):
    """The program's input at this position."""

    index: int


@dataclass(frozen=True)
class Local(Expr):
    """The value of an earlier step of the enclosing `Let` or `Program`."""

    index: int


@dataclass(frozen=True)
class Constant(Expr):
    """A float32 that is part of the code."""

    value: float


@dataclass(frozen=True)
class Apply(Expr):
    """An operator, by its name in each backend's table, applied to operands."""

    operator: str
    operands: tuple[Expr, ...]


@dataclass(frozen=True)
class Cast(Expr):
    """A conversion. One to half precision rounds the value, which then widens again."""

    operand: Expr
    dtype: torch.dtype


@dataclass(frozen=True)
class Reduce(Expr):
    """The "sum", "amax" or "amin" of a row, as the value of all its elements."""

    operator: str
    operand: Expr


@dataclass(frozen=True)
class Let(Expr):
    """`result`, after `steps`. A tree would repeat a value for each of its uses."""

    steps: tuple[Expr, ...]
    result: Expr


def evaluate(
    expr: Expr,
    inputs: Sequence[T] | Mapping[int, T],
    operators: Mapping[str, Callable[..., T]],
    steps: Sequence[T] | Mapping[int, T] = (),
) -> T:
    """Run `expr` on any kind of value: tensors give its result, kernel values give its code."""
    if isinstance(expr, Input):
        return inputs[expr.index]
    if isinstance(expr, Local):
        return steps[expr.index]
    if isinstance(expr, Constant):
        return operators["constant"](expr.value)
    if isinstance(expr, Cast):
        return operators["cast"](evaluate(expr.operand, inputs, operators, steps), expr.dtype)
    if isinstance(expr, Reduce):
        return operators[expr.operator](evaluate(expr.operand, inputs, operators, steps))
    if isinstance(expr, Let):
        values: list[T] = []
        for step in expr.steps:
            values.append(evaluate(step, inputs, operators, values))
        return evaluate(expr.result, inputs, operators, values)
    assert isinstance(expr, Apply)
    operands = (evaluate(operand, inputs, operators, steps) for operand in expr.operands)
    return operators[expr.operator](*operands)
