"""The cases for fused programs."""

from functools import partial

import torch
from torch import Tensor

from braze.backends.base.fused import Piece
from braze.conformance.data import Data
from braze.conformance.runner import Case, Trial, variants_of
from braze.expr import Apply, Assembler, Cast, Constant, Expr, Input, Program, Reduce
from braze.ops.fused import run_programs

# The inputs: a matrix, a row, a column and a scalar.
_X, _ROW, _COLUMN, _SCALE = map(Input, range(4))


def _apply(operator: str, *operands: Expr) -> Expr:
    return Apply(operator, operands)


def _softmax() -> tuple[Expr, ...]:
    scores = _apply("where", _apply("gt", _ROW, _COLUMN), _X * _SCALE, Constant(-9.0))
    weights = _apply("exp", scores - Reduce("amax", scores))
    return weights / Reduce("sum", weights), Reduce("amin", _X)


def _std() -> tuple[Expr, ...]:
    """In float64, as fusion computes it."""
    x, count = Cast(_X, torch.float64), Reduce("sum", Cast(Constant(1.0), torch.float64))
    deviation = x - Reduce("sum", x) / count
    return (Cast(_apply("sqrt", Reduce("sum", deviation * deviation) / count), torch.float32),)


_PROGRAMS: dict[str, tuple[Expr, ...]] = {
    "arithmetic": (
        _apply("fma", _X, _ROW, _COLUMN) / _SCALE,
        _apply("maximum", Cast(_X, torch.bfloat16), _apply("floor", _ROW)),
        Cast(_X * _SCALE, torch.int32),
    ),
    "functions": (
        *(_apply(name, _X) for name in ("sin", "cos", "tanh", "sigmoid", "erf", "expm1")),
        *(_apply(name, _apply("abs", _X)) for name in ("log", "log1p", "sqrt")),
    ),
    "softmax": _softmax(),
    "std": _std(),
}


def fused(
    data: Data, program: str, rows: int, width: int, dtype: torch.dtype = torch.float32
) -> Trial:
    code, shape = Assembler(), (2, rows, width)
    trees = _PROGRAMS[program]
    outputs = [code.inline(tree, lambda number: code.step(Input(number))).index for tree in trees]
    inputs = data.normal(*shape, dtype=dtype), data.normal(width), data.normal(rows, 1)
    tensors = tuple(each.expand(shape) for each in inputs)
    piece = Piece(Program(code.steps, tuple(outputs)), tensors, (1.5,))

    def run() -> tuple[Tensor, ...]:
        make = partial(data.normal, 2, rows, dtype=dtype)
        outs = tuple(make(1 if isinstance(tree, Reduce) else width) for tree in trees)
        run_programs([piece], outs)
        return outs

    return Trial(run)


CASES: tuple[Case, ...] = (
    *variants_of(
        fused,
        {"program": "softmax", "rows": 7, "width": 4133},
        {"program": "softmax", "rows": 300, "width": 45},
        {"program": "softmax", "rows": 3, "width": 7, "dtype": torch.bfloat16},
        {"program": "std", "rows": 3, "width": 4133},
        {"program": "arithmetic", "rows": 3, "width": 20001},
        {"program": "arithmetic", "rows": 1, "width": 1, "dtype": torch.float16},
        {"program": "arithmetic", "rows": 5, "width": 131},
        {"program": "functions", "rows": 5, "width": 131},
    ),
)
