"""Row-wise arithmetic between a model's matrix products, as `expr` programs.

A formula needs no kernel of its own, takes tensors of any strides, and can share a launch with
others. A row's result depends on no other row.
"""

from collections.abc import Callable
from inspect import signature
from typing import NamedTuple

from torch import Tensor

from braze import expr
from braze.backends.base.fused import Fused, Piece
from braze.expr import Apply, Constant, Expr
from braze.ops import checks, dispatch


class Bound(NamedTuple):
    """A formula with its arguments."""

    piece: Piece
    out: Tensor


class Formula:
    """Decorates a function of `Expr`s. It is called with tensors first, and then numbers.

    Tensors broadcast to the shape of the first, which has two or more dimensions. `out` has that
    shape too, or one value a row, and may be an input.
    """

    def __init__(self, write: Callable[..., Expr]) -> None:
        code = expr.Assembler()
        tree = write(*map(expr.Input, range(len(signature(write).parameters))))
        result = code.inline(tree, lambda number: code.step(expr.Input(number)))
        self._program = expr.Program(code.steps, (result.index,))

    def __call__(self, *arguments: Tensor | float, out: Tensor) -> Tensor:
        run_together(self.bind(*arguments, out=out))
        return out

    def bind(self, *arguments: Tensor | float, out: Tensor) -> Bound:
        tensors = [each for each in arguments if isinstance(each, Tensor)]
        shape = tensors[0].shape
        checks.floats("out", out, (*shape[:-1], 1) if out.shape[-1] == 1 else shape)
        scalars = tuple(map(float, arguments[len(tensors) :]))
        return Bound(Piece(self._program, tuple(x.expand(shape) for x in tensors), scalars), out)


def run_together(*formulas: Bound) -> None:
    """In one launch. None may write what another reads."""
    call = Fused(tuple(each.piece for each in formulas))
    outputs = [dispatch.Output("out", out, out.shape, out.dtype, out.shape) for _, out in formulas]
    dispatch.run(call, outputs, list(call.tensors()))


def unit_rms(x: Expr, eps: Expr, width: Expr) -> Expr:
    """Each row of `x`, which has `width` values, at a root mean square of 1."""
    mean_square = expr.Reduce("sum", x * x) / width
    return x * (Constant(1.0) / Apply("sqrt", (mean_square + eps,)))


@Formula
def rms_normed(x: Expr, gain: Expr, eps: Expr, width: Expr) -> Expr:
    return unit_rms(x, eps, width) * gain


@Formula
def add_rms_normed(residual: Expr, x: Expr, gain: Expr, eps: Expr, width: Expr, by: Expr) -> Expr:
    return residual + unit_rms(x, eps, width) * gain * by


@Formula
def multiply(x: Expr, y: Expr) -> Expr:
    return x * y


@Formula
def sigmoid_gated(x: Expr, gate: Expr) -> Expr:
    return x * Apply("sigmoid", (gate,))


@Formula
def soft_capped(x: Expr, cap: Expr) -> Expr:
    return Apply("tanh", (x / cap,)) * cap
