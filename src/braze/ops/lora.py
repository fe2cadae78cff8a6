"""Low-rank adapters, for a batch in which each row has its own. The engine is the caller."""

from typing import NamedTuple

from torch import Tensor

from braze.backends.base import PackedWeight, calls
from braze.backends.base.lora_calls import LoraUpdate
from braze.ops import checks, dispatch, layout
from braze.ops.matmul import RmsNorm, _epilogue, check_norm


class LoraStack(NamedTuple):
    """The adapters of one linear layer. Each takes as many rows of `a` and `b` as its rank."""

    a: Tensor  # [stacked ranks, in]
    b: Tensor  # [stacked ranks, out]: transposed, and times the adapter's scale
    spans: Tensor  # [adapters, 2]: the first row of each, and its rank
    max_rank: int


def lora_update(
    x: Tensor,
    stack: LoraStack,
    ids: Tensor,
    bias: Tensor | None = None,
    *,
    norm: RmsNorm | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`bias + norm(x) @ A.T @ B.T`, with adapter `ids[n]` for row `n` of `x` [rows, in].

    A row's result does not depend on the other rows. That of an adapter of rank 0 acts in
    `linear_with_updates` exactly as `bias` does in `linear`.
    """
    checks.floats("x", x, ("rows", "in_features"))
    rows, depth = x.shape
    checks.floats("a", stack.a, ("stacked ranks", depth))
    checks.floats("b", stack.b, (len(stack.a), "out_features"))
    checks.indices("spans", stack.spans, ("adapters", 2))
    checks.indices("ids", ids, (rows,))
    checks.within("ids", ids, 0, len(stack.spans) - 1)
    checks.number("max_rank", stack.max_rank, low=0)
    shape = rows, stack.b.shape[1]
    if bias is not None:
        checks.floats("bias", bias, shape[1:])
    check_norm(norm, depth)

    call = LoraUpdate(
        x=layout.dense(x),
        ids=layout.dense(ids),
        spans=layout.dense(stack.spans),
        a=layout.dense(stack.a),
        b=layout.dense(stack.b),
        max_rank=stack.max_rank,
        bias=layout.optional(bias),
        norm_gain=None if norm is None else layout.dense(norm.weight),
        norm_eps=0.0 if norm is None else float(norm.eps),
    )
    return dispatch.run(call, [dispatch.Output("out", out, shape, x.dtype, shape)])[0]


def linear_with_updates(
    x: Tensor,
    weight: PackedWeight,
    updates: Tensor,
    *,
    norm: RmsNorm | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`linear` with a bias for each row, so that `updates` go in before the activation."""
    checks.floats("x", x, ("rows", weight.in_features))
    checks.floats("updates", updates, (len(x), weight.out_features))
    check_norm(norm, weight.in_features)
    halves = 1 + weight.gated
    shape = len(x), weight.out_features // halves
    operands = list(layout.dense(updates).tensor_split(halves, dim=1))
    if residual is not None:
        checks.floats("residual", residual, shape)
        operands.append(layout.dense(residual)[:])

    call = calls.Linear(
        x=layout.dense(x),
        weight=weight,
        gated=weight.gated,
        norm_gain=None if norm is None else layout.dense(norm.weight),
        norm_eps=0.0 if norm is None else float(norm.eps),
        epilogue=_epilogue(halves, True, activation, residual is not None),
        operands=tuple(operands),
    )
    return dispatch.run(call, [dispatch.Output("out", out, shape, x.dtype, shape)], operands)[0]
