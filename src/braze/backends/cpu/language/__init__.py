"""The kernel language: Python that, when run, writes LLVM IR. See docs/kernels.md."""

from braze.backends.cpu.language.arrays import Array, Lanes, Var
from braze.backends.cpu.language.kernel import Kernel
from braze.backends.cpu.language.values import (
    Int,
    Number,
    Value,
    concat,
    constant,
    fma,
    intrinsic,
    maximum,
    minimum,
    transpose,
    where,
)

__all__ = [
    "Array",
    "Int",
    "Kernel",
    "Lanes",
    "Number",
    "Value",
    "Var",
    "concat",
    "constant",
    "fma",
    "intrinsic",
    "maximum",
    "minimum",
    "transpose",
    "where",
]
