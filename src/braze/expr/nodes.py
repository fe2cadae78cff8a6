"""Expression trees. They are immutable, and their `repr` identifies them in a kernel's key."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu")


@dataclass(frozen=True)
class Expr:
    """A value computed element by element, in at least float32."""

    def __add__(self, other: "Expr") -> "Expr":
        return Apply("add", (self, other))

    def __mul__(self, other: "Expr") -> "Expr":
        return Apply("mul", (self, other))


@dataclass(frozen=True)
class Input(Expr):
    """The program's input at this position."""

    index: int


@dataclass(frozen=True)
class Apply(Expr):
    """An operator, by its name in each backend's table, applied to operands."""

    operator: str
    operands: tuple[Expr, ...]


def evaluate(expr: Expr, inputs: Sequence[T], operators: Mapping[str, Callable[..., T]]) -> T:
    """Run `expr` on any kind of value: tensors give its result, kernel values give its code."""
    if isinstance(expr, Input):
        return inputs[expr.index]
    assert isinstance(expr, Apply)
    operands = (evaluate(operand, inputs, operators) for operand in expr.operands)
    return operators[expr.operator](*operands)
