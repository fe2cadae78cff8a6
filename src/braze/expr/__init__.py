"""Small programs over values, which each backend lowers into its own kernels."""

from braze.expr.nodes import (
    ACTIVATIONS,
    Apply,
    Cast,
    Constant,
    Expr,
    Input,
    Let,
    Local,
    Reduce,
    evaluate,
)
from braze.expr.program import Assembler, Program, operands_of

__all__ = [
    "ACTIVATIONS",
    "Apply",
    "Assembler",
    "Cast",
    "Constant",
    "Expr",
    "Input",
    "Let",
    "Local",
    "Program",
    "Reduce",
    "evaluate",
    "operands_of",
]
