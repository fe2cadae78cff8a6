"""Small programs over values, which each backend lowers into its own kernels."""

from braze.expr.nodes import ACTIVATIONS, Apply, Expr, Input, evaluate

__all__ = ["ACTIVATIONS", "Apply", "Expr", "Input", "evaluate"]
