"""Norms and activations of voxels' features."""

from torch import Tensor

from braze import expr
from braze.backends.base import sparse_calls as calls
from braze.errors import ArgumentError
from braze.ops import checks, dispatch, layout
from braze.ops.sparse import shared


def group_norm(
    x: Tensor,
    cu_seqlens: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Normalise `x` [rows, channels] over each group of channels in each span of `cu_seqlens`."""
    checks.floats("x", x, ("rows", "channels"))
    shared.check_starts("cu_seqlens", cu_seqlens, "items + 1", len(x))
    if not isinstance(groups, int) or groups < 1 or x.shape[1] % groups:
        raise ArgumentError(f"groups is {groups!r}; it must divide the {x.shape[1]} channels")
    checks.number("eps", eps, low=0)
    for name, value in (("weight", weight), ("bias", bias)):
        if value is not None:
            checks.floats(name, value, x.shape[1:])
    affine = layout.optional(weight), layout.optional(bias)
    call = calls.GroupNorm(layout.dense(x), layout.dense(cu_seqlens), *affine, groups, float(eps))
    return dispatch.run(call, [dispatch.Output("out", out, x.shape, x.dtype, x.shape)])[0]


def head_norm(x: Tensor, weight: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`x / max(|x|, 1e-12) * sqrt(size) * weight`, for each head of `x` [rows, heads, size]."""
    checks.floats("weight", weight, ("heads", "size"))
    checks.floats("x", x, ("rows", *weight.shape))
    call = calls.HeadNorm(layout.dense(x), layout.dense(weight))
    return dispatch.run(call, [dispatch.Output("out", out, x.shape, x.dtype, x.shape)])[0]


def activate(x: Tensor, activation: str, *, out: Tensor | None = None) -> Tensor:
    """Apply "silu", "gelu", "gelu_tanh" or "relu".

    PyTorch's own round the last few elements of each thread's share differently, so their
    results change with the number of threads. These do not.
    """
    checks.rows("x", x)
    checks.choice("activation", activation, expr.ACTIVATIONS)
    flat = layout.matrix_shape(x.shape)
    call = calls.Activate(layout.dense(x, flat), activation)
    return dispatch.run(call, [dispatch.Output("out", out, x.shape, x.dtype, flat)])[0]
