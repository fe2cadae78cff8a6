"""RMSNorm and LayerNorm over the last dimension, with an optional residual added first."""

from typing import overload

from torch import Tensor

from braze.backends.base import calls
from braze.errors import ArgumentError
from braze.ops import checks, dispatch, layout


@overload
def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    residual: None = None,
    out: Tensor | None = None,
) -> Tensor: ...
@overload
def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    residual: Tensor,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> tuple[Tensor, Tensor]: ...
def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    residual: Tensor | None = None,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`x / rms(x) * weight`. With a residual: the norm of `x + residual`, and that sum."""
    return _norm(x, weight, None, eps, residual, out, residual_out, centred=False)


@overload
def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: None = None,
    out: Tensor | None = None,
) -> Tensor: ...
@overload
def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> tuple[Tensor, Tensor]: ...
def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`(x - mean) / std * weight + bias`. With a residual: the norm of the sum, and the sum."""
    return _norm(x, weight, bias, eps, residual, out, residual_out, centred=True)


def _norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    residual: Tensor | None,
    out: Tensor | None,
    residual_out: Tensor | None,
    *,
    centred: bool,
) -> Tensor | tuple[Tensor, Tensor]:
    checks.rows("x", x)
    checks.number("eps", eps, low=0)
    for name, value in (("weight", weight), ("bias", bias)):
        if value is not None:
            checks.floats(name, value, x.shape[-1:])
    flat = layout.matrix_shape(x.shape)
    outputs = [dispatch.Output("out", out, x.shape, x.dtype, flat)]
    if residual is not None:
        checks.floats("residual", residual, x.shape)
        outputs.append(dispatch.Output("residual_out", residual_out, x.shape, x.dtype, flat))
        if _coincide(out, residual_out):
            raise ArgumentError("out and residual_out must not be the same buffer")
    elif residual_out is not None:
        raise ArgumentError("residual_out was given without a residual")

    call = calls.Norm(
        x=layout.dense(x, flat),
        residual=layout.optional(residual, flat),
        gain=layout.optional(weight),
        bias=layout.optional(bias),
        eps=float(eps),
        centred=centred,
    )
    in_place = [call.x] if call.residual is None else [call.x, call.residual]
    results = dispatch.run(call, outputs, in_place)
    return results[0] if residual is None else (results[0], results[1])


def _coincide(first: Tensor | None, second: Tensor | None) -> bool:
    if not isinstance(first, Tensor) or not isinstance(second, Tensor):
        return False
    return first.numel() > 0 and layout.is_same_view(first, second)
