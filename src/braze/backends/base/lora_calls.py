"""The call of low-rank adapters. What `calls` promises holds for it too."""

from dataclasses import dataclass

from torch import Tensor

from braze.backends.base.calls import Call


@dataclass(frozen=True)
class LoraUpdate(Call):
    """`bias + norm(x) @ a[span].T @ b[span]`, where each row of `x` has the span `spans[id]`.

    `a` is [stacked ranks, in] and `b` [stacked ranks, out]. A span is a first row of both, and a
    rank of at most `max_rank`. With a rank of 0 the result is exactly `bias`, or else -0.0, the
    one number whose addition changes no bit.
    """

    x: Tensor
    ids: Tensor
    spans: Tensor
    a: Tensor
    b: Tensor
    max_rank: int
    bias: Tensor | None
    norm_gain: Tensor | None
    norm_eps: float
