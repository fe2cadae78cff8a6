"""What each operator of an `expr` program is in the kernel language."""

from collections.abc import Callable, Sequence

from braze import expr
from braze.backends.cpu.language import Value, maths

_OPERATORS: dict[str, Callable[..., Value]] = {
    "add": Value.__add__,
    "mul": Value.__mul__,
    "silu": maths.silu,
    "gelu": maths.gelu,
    "gelu_tanh": maths.gelu_tanh,
    "relu": maths.relu,
}


def lower(program: expr.Expr, inputs: Sequence[Value]) -> Value:
    """Write the code of `program`."""
    return expr.evaluate(program, inputs, _OPERATORS)
