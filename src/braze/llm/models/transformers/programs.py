"""Braze's kernels for the small PyTorch operators that lie between a model's products."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from braze.expr import Apply, Constant
from braze.ops.formulas import Bound, Formula, multiply, run_together

copied = Formula(lambda x: x)

_RANK = 4  # All tensors are given this many dimensions, so that they share kernels.
_aten = torch.ops.aten
# Only what IEEE 754 rounds in one way, so that a replay gives the bits that PyTorch does.
_EXACT = {
    _aten.add.Tensor: Formula(lambda x, y: x + y),
    _aten.sub.Tensor: Formula(lambda x, y: x - y),
    _aten.mul.Tensor: multiply,
    _aten.neg.default: Formula(lambda x: Apply("neg", (x,))),
    _aten.rsqrt.default: Formula(lambda x: Constant(1.0) / Apply("sqrt", (x,))),
    _aten.clone.default: copied,
}


def fits(*values: object) -> bool:
    """Whether `compute` takes these as operands. The first must be a tensor."""
    first = values[0]
    return isinstance(first, Tensor) and all(
        type(x) is Tensor
        and x.dtype == torch.float32
        and x.device == first.device
        and x.ndim <= _RANK
        and x.numel() > 0
        for x in values
        if not isinstance(x, int | float)
    )


def compute(formula: Formula, *operands: Tensor | float, out: Tensor) -> None:
    """`formula` of tensors, which are broadcast, and then of numbers."""
    run_together(_bind(formula, operands, out))


def submit_exactly(func: Any, args: Sequence[Any], kwargs: dict[str, Any], out: Any) -> bool:
    """Compute an ATen operator's result `out` with a kernel, if there is one for it."""
    if not fits(out):
        return False
    if func is _aten.cat.default and not kwargs and fits(*args[0]):
        parts, dim = args[0], args[1] if len(args) > 1 else 0
        targets = out.split([part.shape[dim] for part in parts], dim)
        run_together(*(_bind(copied, [x], y) for x, y in zip(parts, targets, strict=True)))
    elif func is _aten.pow.Tensor_Scalar and args[1] == 2 and fits(args[0]):
        compute(multiply, args[0], args[0], out=out)
    elif func in _EXACT and kwargs.keys() <= {"memory_format"} and fits(*args):
        compute(_EXACT[func], *args, out=out)
    else:
        return False
    return True


def _bind(formula: Formula, operands: Sequence[Tensor | float], out: Tensor) -> Bound:
    tensors = torch.broadcast_tensors(*(x for x in operands if isinstance(x, Tensor)))  # type: ignore[no-untyped-call]
    *tensors, out = (each[(None,) * (_RANK - each.ndim)] for each in (*tensors, out))
    return formula.bind(*tensors, *operands[len(tensors) :], out=out)
