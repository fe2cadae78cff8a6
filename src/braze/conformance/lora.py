"""The cases for low-rank adapters."""

from itertools import accumulate
from typing import Any

import torch

from braze import ops
from braze.conformance.data import Data
from braze.conformance.runner import Case, Trial, variants_of
from braze.ops import lora


def lora_update(
    data: Data, rows: int, depth: int, width: int, ranks: tuple[int, ...], fused: bool = False
) -> Trial:
    """Rows take the adapters in runs of 9, so some tiles have one adapter and some have two."""
    a = data.normal(sum(ranks), depth, scale=depth**-0.5)
    b = data.normal(sum(ranks), width)
    spans = [[end - rank, rank] for end, rank in zip(accumulate(ranks), ranks, strict=True)]
    stack = lora.LoraStack(a, b, data.place(torch.tensor(spans, dtype=torch.int32)), max(ranks))
    x, ids = data.normal(rows, depth), data.integers([n // 9 % len(ranks) for n in range(rows)])
    bias, norm = (
        (data.normal(width), ops.RmsNorm(data.normal(depth), 1e-3)) if fused else [None] * 2
    )
    return Trial(lambda: lora.lora_update(x, stack, ids, bias, norm=norm))


def linear_with_updates(data: Data, rows: int, gated: bool) -> Trial:
    weight = ops.pack_weight(data.normal(74, 131, scale=0.1), "none", gated=gated)
    x, updates = data.normal(rows, 131), data.normal(rows, 74)
    options: dict[str, Any] = {"activation": "silu"} if gated else {"residual": updates.flip(0)}
    return Trial(lambda: lora.linear_with_updates(x, weight, updates, **options))


CASES: tuple[Case, ...] = (
    *variants_of(linear_with_updates, {"gated": True}, {"gated": False}, rows=9),
    *variants_of(
        lora_update,
        {},
        {"rows": 0},
        {"rows": 1, "depth": 1, "width": 1, "ranks": (1,)},
        {"ranks": (0,), "fused": True},
        {"depth": 300, "width": 333, "fused": True},
        rows=31,
        depth=131,
        width=75,
        ranks=(5, 0, 18),
    ),
)
