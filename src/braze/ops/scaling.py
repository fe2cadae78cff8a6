"""The scaled sum with which some models write to their residual stream."""

from torch import Tensor

from braze.backends.base import expert_calls
from braze.ops import checks, dispatch, layout


def scaled_sum(
    x: Tensor, scale: float, residual: Tensor | None = None, *, out: Tensor | None = None
) -> Tensor:
    """`x * scale + residual`, for `x` [rows, width]."""
    checks.floats("x", x, ("rows", "width"))
    checks.number("scale", scale)
    if residual is not None:
        checks.floats("residual", residual, x.shape)
    call = expert_calls.ScaledSum(layout.dense(x), layout.optional(residual), float(scale))
    output = dispatch.Output("out", out, x.shape, x.dtype, x.shape)
    return dispatch.run(call, [output], list(call.tensors()))[0]
