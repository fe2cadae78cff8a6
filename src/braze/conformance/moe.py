"""The cases for mixtures of experts."""

from collections.abc import Iterator
from typing import Any

import torch

from braze import ops
from braze.conformance.data import Data
from braze.conformance.runner import Case, Trial, variants_of
from braze.ops import experts as expert_ops
from braze.ops import scaling

# The reference does not quantise inputs; here two products in a row do, and one is gated.
_INPUT_QUANTIZATION = 0.06


def route(
    data: Data,
    tokens: int,
    experts: int,
    top_k: int,
    bias: bool = False,
    scaled: bool = False,
    **options: Any,
) -> Trial:
    logits, offsets = data.normal(tokens, experts), data.normal(experts, scale=0.2)
    if scaled:
        options["expert_scales"] = data.normal(experts)
    return Trial(lambda: ops.route(logits, top_k, bias=offsets if bias else None, **options))


def moe(
    data: Data,
    tokens: int,
    experts: int,
    top_k: int,
    format: str,
    hidden: int = 75,
    inner: int = 37,
    shared: int = 0,
    dtype: torch.dtype = torch.float32,
    fused: bool = False,
    first_expert: int | None = None,
    elsewhere: bool = False,
    clamped: bool = False,
) -> Trial:
    """Ids are drawn freely, so a token may name an expert twice. `shared` is a width.

    With `elsewhere`, other ranks serve about half of the choices. `clamped` experts are gpt-oss's.
    """

    def mlp(*count: int, width: int) -> tuple[torch.Tensor, torch.Tensor]:
        gate_up = data.normal(*count, 2 * width, hidden, dtype=dtype, scale=hidden**-0.5)
        return gate_up, data.normal(*count, hidden, width, dtype=dtype, scale=width**-0.5)

    packed = ops.pack_experts(
        *mlp(experts, width=inner), format, shared=mlp(width=shared) if shared else None
    )
    x = data.normal(tokens, hidden, dtype=dtype)
    weights, ids = data.uniform(tokens, top_k), data.below(experts, tokens, top_k)
    if elsewhere:
        ids = data.below(2 * experts, tokens, top_k)
        if first_expert is None:
            ids.masked_fill_(ids >= experts, -1)
    options: dict[str, Any] = {
        "norm": ops.RmsNorm(data.normal(hidden), 1e-3),
        "residual": data.normal(tokens, hidden, dtype=dtype),
        "activation": "gelu_tanh",
    }
    if clamped:
        options["activation"] = ops.ClampedSwiglu(1.3, 0.8)
        options["gate_up_bias"] = data.normal(experts, 2 * inner, dtype=dtype)
        options["down_bias"] = data.normal(experts, hidden, dtype=dtype)
    return Trial(
        lambda: ops.moe(
            x, packed, weights, ids, first_expert=first_expert, **options if fused else {}
        ),
        0.0 if format == "none" else _INPUT_QUANTIZATION,
    )


def head_linear(
    data: Data, tokens: int, heads: int, depth: int, columns: int, format: str
) -> Trial:
    weight = expert_ops.pack_heads(data.normal(heads, columns, depth, scale=depth**-0.5), format)
    x, slack = (
        data.normal(tokens, heads, depth),
        0.0 if format == "none" else _INPUT_QUANTIZATION / 2,
    )
    return Trial(lambda: expert_ops.head_linear(x, weight, columns), slack)


def scaled_sum(data: Data, rows: int, width: int, residual: bool = False) -> Trial:
    x, added = data.normal(rows, width), data.normal(rows, width) if residual else None
    return Trial(lambda: scaling.scaled_sum(x, 0.22, added))


def _cases() -> Iterator[Case]:
    grouped = {"experts": 45, "top_k": 6, "groups": 5, "top_groups": 2}
    yield from variants_of(
        route,
        {},
        {"tokens": 0},
        {"top_k": 37},
        {"experts": 1, "top_k": 1},
        {"renormalize": False, "scale": 2.5},
        {"scaled": True},
        grouped,
        grouped | {"scoring": "sigmoid", "bias": True},
        tokens=29,
        experts=37,
        top_k=3,
    )
    for format in ("none", "int8", "int4"):
        yield from variants_of(
            moe,
            {"tokens": 1},
            {"tokens": 0},
            {"top_k": 0},
            {"experts": 1, "top_k": 1},
            {"shared": 50},
            {"tokens": 1, "elsewhere": True},
            {"shared": 50, "elsewhere": True, "first_expert": 3},
            {"tokens": 700, "experts": 3, "shared": 37, "elsewhere": True},
            tokens=23,
            experts=7,
            top_k=3,
            format=format,
        )
    yield from variants_of(
        moe,
        {"format": "none", "hidden": 1, "inner": 1, "dtype": torch.bfloat16},
        {"format": "int8", "hidden": 1100, "inner": 131},
        tokens=31,
        experts=4,
        top_k=2,
        fused=True,
    )
    yield from variants_of(
        moe,
        *({"tokens": tokens} for tokens in (23, 1)),
        {"tokens": 300, "elsewhere": True, "first_expert": 3},
        experts=7,
        top_k=3,
        format="none",
        fused=True,
        clamped=True,
    )
    yield from variants_of(
        head_linear,
        {},
        {"tokens": 0},
        {"tokens": 1, "heads": 1, "columns": 1},
        {"tokens": 300, "columns": 131},
        {"format": "int8"},
        tokens=7,
        heads=3,
        depth=75,
        columns=37,
        format="none",
    )
    yield from variants_of(scaled_sum, {}, {"rows": 0}, {"residual": True}, rows=5, width=37)


CASES: tuple[Case, ...] = tuple(_cases())
