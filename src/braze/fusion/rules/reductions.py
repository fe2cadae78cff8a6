"""Operators that reduce rows. They round once, and are at least as precise as PyTorch's."""

import math
from collections.abc import Sequence
from functools import partial

import torch

from braze.expr import Cast, Expr, Reduce
from braze.fusion.layout import merged_stride
from braze.fusion.rules.elementwise import ONE, Rule, apply
from braze.fusion.rules.elementwise import RULES as ELEMENTWISE
from braze.fusion.rules.sketch import Arg, Sketch, require
from braze.runtime.processor import compute_units

Dims = int | Sequence[int] | None

# One thread reduces a whole row, so long rows are left to PyTorch above this many threads a row.
_MAX_THREADS_PER_ROW = 4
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
    is_serial = input.layout.numel // width * _MAX_THREADS_PER_ROW < compute_units()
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


def _global_pool(s: Sketch, input: Arg, output_size: Sequence[int] | int) -> Expr:
    require(output_size in (1, (1, 1), [1, 1]), "it gives more than one value a channel")
    s.options["is_composite"] = True  # So that it fuses alone, and a network stays one replay.
    return _mean(s, input, (-2, -1), keepdim=True)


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


def _mean64(x: Expr, count: Expr) -> Expr:
    """The mean in float64, which cannot overflow, and is exact for a constant row of float32."""
    return Reduce("sum", x) / Cast(count, torch.float64)


def _variance(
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
    x = Cast(s.value(input), torch.float64)  # As in PyTorch: squares can leave float32's range.
    deviation = x - _mean64(x, s.value(width, torch.int64))
    variance = _mean64(deviation * deviation, s.unrounded(freedom))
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


def _centred(x: Expr, count: Expr) -> Expr:
    """The mean is subtracted in two float32 parts, since its rounding can dwarf the spread."""
    mean = _mean64(Cast(x, torch.float64), count)
    high = Cast(mean, torch.float32)
    return x - high - Cast(mean - Cast(high, torch.float64), torch.float32)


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
    width = _choose_rows(s, input, range(-len(shape), 0), keepdim=True)
    s.shape, s.options["is_composite"] = input.shape, True
    x = _centred(s.value(input), s.value(width, torch.int64)) if centred else s.value(input)
    epsilon = s.unrounded(torch.finfo(torch.float32).eps if eps is None else eps)
    x *= ONE / apply("sqrt", Reduce("sum", x * x) / s.unrounded(width) + epsilon)
    if weight is not None:
        x *= s.value(weight, torch.float32)
    return x if bias is None else x + s.value(bias, torch.float32)


RULES: dict[str, Rule] = {
    **{name: partial(_extreme, name) for name in ("amax", "amin")},
    **{name: partial(_extreme_or_pairwise, name) for name in ("max", "min")},
    "sum": _sum,
    "mean": _mean,
    "adaptive_avg_pool2d": _global_pool,
    "var": partial(_variance, False),
    "std": partial(_variance, True),
    "softmax": _softmax,
    "log_softmax": _log_softmax,
    "layer_norm": partial(_norm, True),
    "rms_norm": lambda s, input, normalized_shape, weight=None, eps=None: _norm(
        False, s, input, normalized_shape, weight, None, eps
    ),
}
