"""The all-reduce over memory that the ranks of one host share. `distributed` owns that memory."""

from dataclasses import dataclass
from typing import get_args

import torch
from torch import Tensor

from braze.backends.base.collective_calls import BLAME, DTYPES, AllReduce, Failure, Phase, Word
from braze.errors import ArgumentError
from braze.ops import checks, dispatch, layout
from braze.ops.matmul import RmsNorm, check_norm

__all__ = ["BLAME", "DTYPES", "Exchange", "Failure", "Phase", "Word", "all_reduce"]


@dataclass(frozen=True)
class Exchange:
    """One rank's view of the shared memory, and how it waits for the others."""

    control: Tensor  # int64 [ranks, Word.COUNT], zero at first
    slots: Tensor  # uint8 [2, ranks, bytes]
    rank: int
    timeout: float  # seconds
    spins: int  # looks at a late rank before yielding the core

    def holds(self, x: Tensor) -> bool:
        """Whether `x` goes in one piece."""
        return x.nbytes <= self.slots.shape[2]


def all_reduce(
    x: Tensor,
    exchange: Exchange,
    *,
    norm: RmsNorm | None = None,
    scale: float = 1.0,
    residual: Tensor | None = None,
    wide: bool = True,
    phase: Phase = "both",
    out: Tensor | None = None,
) -> Tensor:
    """`residual + scale * norm(sum)`, of `x` [rows, width] summed over the ranks.

    A graph cannot raise halfway, so a failure is left in `Word.FAILURE` for the caller to check.
    """
    checks.tensor("x", x, DTYPES, ("rows", "width"))
    _check_exchange(exchange)
    checks.number("scale", scale)
    checks.choice("phase", phase, get_args(Phase))
    if phase != "both" and not exchange.holds(x):
        raise ArgumentError(f"x has {x.nbytes:,} bytes, too many to {phase} in one piece")
    check_norm(norm, x.shape[1])
    if residual is not None:
        checks.floats("residual", residual, x.shape)

    call = AllReduce(
        x=layout.dense(x),
        control=exchange.control,
        slots=exchange.slots.view(x.dtype),
        rank=exchange.rank,
        timeout=exchange.timeout,
        spins=exchange.spins,
        wide=wide or x.dtype == torch.float32,
        phase=phase,
        norm_gain=None if norm is None else layout.dense(norm.weight),
        norm_eps=0.0 if norm is None else float(norm.eps),
        scale=float(scale),
        residual=layout.optional(residual),
    )
    in_place = [call.x] if call.residual is None else [call.x, call.residual]
    return dispatch.run(call, [dispatch.Output("out", out, x.shape, x.dtype, x.shape)], in_place)[0]


def _check_exchange(exchange: Exchange) -> None:
    control, slots = exchange.control, exchange.slots
    checks.tensor("control", control, (torch.int64,), ("ranks", Word.COUNT))
    checks.tensor("slots", slots, (torch.uint8,), (2, len(control), "bytes"))
    checks.choice("rank", exchange.rank, range(len(control)))
    checks.number("timeout", exchange.timeout, low=0)
    if not (control.is_contiguous() and slots.is_contiguous()):
        raise ArgumentError("control and slots must be contiguous")
    if not slots.shape[2] or slots.shape[2] % 4:
        raise ArgumentError(f"a slot has {slots.shape[2]} bytes; it needs a multiple of 4")
