"""Operators that reduce rows. Like PyTorch's, they work in float32 and round once."""

import math
from collections.abc import Sequence
from functools import partial

import torch

from braze.expr import Cast, Expr, Reduce
from braze.fusion.elementwise_rules import ONE, Rule, apply
from braze.fusion.elementwise_rules import RULES as ELEMENTWISE
from braze.fusion.layout import merged_stride
from braze.fusion.sketch import Arg, Sketch, require
from braze.runtime.processor import compute_units

Dims = int | Sequence[int] | None

# A row stays on one thread, which a fused pass repays only up to this many idle threads a row.
_IDLE_THREADS = 4
_LONG_ROW = 1 << 16


def _choose_rows(s: Sketch, input: Arg, dim: Dims, keepdim: bool) -> int:
    """Note which dimensions make a row, and return its length."""
    shape, rank = input.shape, len(input.shape)
    require(rank, "the tensor has no dimensions")
    listed = [dim] if isinstance(dim, int) else dim or range(rank)
    dims = sorted({each % rank for each in listed}, key=lambda each: -input.layout.strides[each])
    width = math.prod(shape[each] for each in dims)
    is_dense = width == 1 or merged_stride(input.layout, dims) == 1
    require(is_dense, "it reduces across strided memory")
    is_serial = input.layout.numel // width * _IDLE_THREADS < compute_units()
    require(width < _LONG_ROW or not is_serial, "it has too few rows for the threads")
    s.kind, s.dims = "reduction", tuple(dims)
    kept = (1 if each in dims else n for each, n in enumerate(shape) if keepdim or each not in dims)
    s.shape = tuple(kept)
    return width


def _sum(
    s: Sketch, input: Arg, dim: Dims = None, keepdim: bool = False, *, dtype: object = None
) -> Expr:
    require(s.dtype.is_floating_point or s.dtype == torch.int64)
    _choose_rows(s, input, dim, keepdim)
    return Reduce("sum", s.value(input))


def _mean(
    s: Sketch, input: Arg, dim: Dims = None, keepdim: bool = False, *, dtype: object = None
) -> Expr:
    width = _choose_rows(s, input, dim, keepdim)
    return Reduce("sum", s.value(input, torch.float32)) / s.unrounded(width)


def _extreme(name: str, s: Sketch, input: Arg, dim: Dims = None, keepdim: bool = False) -> Expr:
    require(s.dtype != torch.bool)
    _choose_rows(s, input, dim, keepdim)
    return Reduce(name, s.value(input))


def _extreme_or_pairwise(
    name: str, s: Sketch, input: Arg, dim: Arg | int | None = None, keepdim: bool = False
) -> Expr | None:
    if isinstance(dim, Arg):
        return ELEMENTWISE[f"{name}imum"](s, input, dim)
    return _extreme(f"a{name}", s, input, dim, keepdim)


def _centred(x: Expr, width: Expr) -> Expr:
    return x - Reduce("sum", x) / width


def _spread(
    takes_root: bool,
    s: Sketch,
    input: Arg,
    dim: Dims = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Expr:
    require(not isinstance(dim, bool))
    width = _choose_rows(s, input, dim, keepdim)
    freedom = width - (unbiased if correction is None else correction)
    require(freedom > 0)
    s.options["is_composite"] = True
    # Centring twice removes the rounding of the mean, which matters when it dwarfs the spread.
    count = s.unrounded(width)
    deviation = _centred(_centred(s.value(input), count), count)
    # As in PyTorch, squares of float32 have the range of float64.
    wide = torch.float64 if s.dtype == torch.float32 else torch.float32
    deviation = Cast(deviation, wide)
    variance = Reduce("sum", deviation * deviation) / Cast(s.unrounded(freedom), wide)
    return Cast(apply("sqrt", variance) if takes_root else variance, torch.float32)


def _shifted(s: Sketch, input: Arg, dim: int | None) -> Expr:
    require(dim is not None and s.dtype.is_floating_point)
    _choose_rows(s, input, dim, keepdim=True)
    s.shape, s.options["is_composite"] = input.shape, True
    return s.value(input) - Reduce("amax", s.value(input))


def _softmax(s: Sketch, input: Arg, dim: int | None = None, *_: object, **__: object) -> Expr:
    weights = apply("exp", _shifted(s, input, dim))
    return weights * (ONE / Reduce("sum", weights))


def _log_softmax(s: Sketch, input: Arg, dim: int | None = None, *_: object, **__: object) -> Expr:
    require(s.dtype == torch.float32)
    x = _shifted(s, input, dim)
    return x - apply("log", Reduce("sum", apply("exp", x)))


def _norm(
    centred: bool,
    s: Sketch,
    input: Arg,
    normalized_shape: Sequence[int],
    weight: Arg | None = None,
    bias: Arg | None = None,
    eps: float | None = 1e-5,
) -> Expr:
    shape = tuple(normalized_shape)
    sides = [input.shape[-len(shape) :], *(x.shape for x in (weight, bias) if x is not None)]
    require(all(side == shape for side in sides))
    require(eps is not None or s.dtype == torch.float32)
    width = s.unrounded(_choose_rows(s, input, range(-len(shape), 0), keepdim=True))
    s.shape, s.options["is_composite"] = input.shape, True
    x = _centred(s.value(input), width) if centred else s.value(input)
    least = s.unrounded(torch.finfo(torch.float32).eps if eps is None else eps)
    x *= ONE / apply("sqrt", Reduce("sum", x * x) / width + least)
    if weight is not None:
        x *= s.value(weight, torch.float32)
    return x if bias is None else x + s.value(bias, torch.float32)


RULES: dict[str, Rule] = {
    **{name: partial(_extreme, name) for name in ("amax", "amin")},
    **{name: partial(_extreme_or_pairwise, name) for name in ("max", "min")},
    "sum": _sum,
    "mean": _mean,
    "var": partial(_spread, False),
    "std": partial(_spread, True),
    "softmax": _softmax,
    "log_softmax": _log_softmax,
    "layer_norm": partial(_norm, True),
    "rms_norm": lambda s, input, normalized_shape, weight=None, eps=None: _norm(
        False, s, input, normalized_shape, weight, None, eps
    ),
}
