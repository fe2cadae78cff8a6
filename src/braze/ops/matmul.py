"""Linear layers, and packing their weights."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from braze import expr
from braze.backends.base import PackedWeight, QuantizedMatrix, WeightFormat, calls
from braze.backends.base.formats import weight_format
from braze.errors import ArgumentError, ArgumentTypeError
from braze.ops import checks, dispatch, layout
from braze.runtime.graph import unobserved


class RmsNorm(NamedTuple):
    """An RMSNorm for `linear` to apply to its input, in the pass that reads it."""

    weight: Tensor
    eps: float


def check_norm(norm: RmsNorm | None, width: int) -> None:
    """`norm` is absent, or fits rows of `width` values."""
    if norm is None:
        return
    if not isinstance(norm, RmsNorm):
        raise ArgumentTypeError(f"norm must be an RmsNorm, not {type(norm).__name__}")
    checks.floats("norm.weight", norm.weight, (width,))
    checks.number("norm.eps", norm.eps, low=0)


def pack_weight(
    weight: Tensor | QuantizedMatrix,
    format: str | WeightFormat | None = None,
    *,
    gated: bool = False,
) -> PackedWeight:
    """Quantise an [out, in] matrix to a format, or just lay it out for speed ("none").

    A `QuantizedMatrix` keeps its own format. The result is a copy, for `linear` and `embedding`.
    Pass the `gated` that `linear` will get.
    """
    if isinstance(weight, QuantizedMatrix):
        if format not in (None, weight.format, weight.format.name):
            raise ArgumentError(
                f"weight is quantised as {weight.format} already; give no format, or pack its "
                f"dequantize() as {format}"
            )
        _check_halves(weight, gated)
        with unobserved():
            backend = dispatch.backend_for(weight.device)
            return backend.pack_quantized(weight, bool(gated), torch.float32)
    checks.floats("weight", weight, ("out_features", "in_features"))
    format = weight_format(format)
    if format.is_quantized and not format.can_quantize:
        raise ArgumentError(f"Braze runs {format} codes that other tools made, but makes none")
    _check_halves(weight, gated)
    with unobserved():
        source = layout.dense(weight.detach())
        return dispatch.packer_for(weight).pack_weight(source, format, bool(gated))


def linear(
    x: Tensor,
    weight: Tensor | PackedWeight,
    bias: Tensor | None = None,
    *,
    norm: RmsNorm | None = None,
    activation: str | None = None,
    gated: bool = False,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`activation(norm(x) @ weight.T + bias) + residual`, for `x` of shape [..., in].

    `activation` is "silu", "gelu", "gelu_tanh" or "relu". With `gated`, the activated first half
    of the product multiplies the second half, so the result has half as many columns.
    """
    checks.rows("x", x)
    checks.matrix("weight", weight)
    checks.choice("activation", activation, (None, *expr.ACTIVATIONS))
    out_features, in_features = weight.shape
    *leading, depth = x.shape
    if depth != in_features:
        checks.floats("x", x, (*leading, in_features))
    _check_halves(weight, gated)
    check_norm(norm, in_features)

    halves = 2 if gated else 1
    shape = (*leading, out_features // halves)
    flat = layout.matrix_shape(shape)
    operands: list[Tensor] = []
    if bias is not None:
        checks.floats("bias", bias, (out_features,))
        parts = layout.dense(bias).tensor_split(2) if gated else [layout.dense(bias)]
        operands += [part.expand(flat) for part in parts]
    if residual is not None:
        checks.floats("residual", residual, shape)
        # A view of its own: the output may lie over this tensor as the residual, but not as `x`.
        operands.append(layout.dense(residual, flat)[:])
    if isinstance(weight, Tensor) and not (
        layout.has_dense_rows(weight) or layout.has_dense_rows(weight.T)
    ):
        weight = layout.dense(weight)

    call = calls.Linear(
        x=layout.dense(x, (flat[0], depth)),
        weight=weight,
        gated=bool(gated),
        norm_gain=None if norm is None else layout.dense(norm.weight),
        norm_eps=0.0 if norm is None else float(norm.eps),
        epilogue=_epilogue(halves, bias is not None, activation, residual is not None),
        operands=tuple(operands),
    )
    return dispatch.run(call, [dispatch.Output("out", out, shape, x.dtype, flat)], operands)[0]


def _check_halves(weight: Tensor | PackedWeight | QuantizedMatrix, gated: bool) -> None:
    if isinstance(weight, PackedWeight) and weight.gated != bool(gated):
        raise ArgumentError(f"weight was packed with gated={weight.gated}, but gated is {gated}")
    if gated and weight.shape[0] % 2:
        raise ArgumentError(f"a gated weight needs an even number of rows, not {weight.shape[0]}")


@cache
def _epilogue(halves: int, biased: bool, activation: str | None, residual: bool) -> expr.Expr:
    parts: list[expr.Expr] = [expr.Input(half) for half in range(halves)]
    if biased:
        parts = [part + expr.Input(halves + half) for half, part in enumerate(parts)]
    result = parts[0] if activation is None else expr.Apply(activation, (parts[0],))
    if halves == 2:
        result *= parts[1]
    return result + expr.Input(2 * halves if biased else halves) if residual else result
