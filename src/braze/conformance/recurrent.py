"""The cases for the operators that carry a state."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from braze import ops
from braze.conformance.data import Data
from braze.conformance.runner import Case, Trial, variants_of

F32, BF16 = torch.float32, torch.bfloat16
_MIXED = (1, 9, 2, 0, 1, 5)


def _trial(
    data: Data,
    lengths: tuple[int, ...],
    shape: tuple[int, ...],
    operator: Callable[..., Tensor],
    *inputs: Tensor | None,
    **options: Any,
) -> Trial:
    """Sequences start in turn from a shared page, from zeros, and from their own target."""
    shared, *targets = data.shuffled(len(lengths) + 1).tolist()
    sources = [(shared, -1, page)[number % 3] for number, page in enumerate(targets)]
    indices = [data.integers(each) for each in ([0, *accumulate(lengths)], sources, targets)]
    before = data.normal(len(lengths) + 1, *shape)
    states = data.normal(*before.shape).contiguous()

    def run() -> tuple[Tensor, Tensor]:
        states.copy_(before)
        return operator(*inputs, states, *indices, **options), states.clone()

    return Trial(run)


def causal_conv1d(
    data: Data,
    lengths: tuple[int, ...],
    channels: int,
    taps: int,
    activation: str | None = None,
    gated: bool = False,
    dtype: torch.dtype = F32,
) -> Trial:
    """With gates it has no bias."""
    x, first, last = (data.normal(sum(lengths), channels, dtype=dtype) for _ in range(3))
    inputs = x, data.normal(taps, channels, dtype=dtype).T, None if gated else data.normal(channels)
    options = {"input_gate": first, "output_gate": last} if gated else {}
    shape = taps - 1, channels
    return _trial(
        data, lengths, shape, ops.causal_conv1d, *inputs, activation=activation, **options
    )


def _scan_inputs(
    data: Data, tokens: int, heads: tuple[int, int], sizes: tuple[int, int], dtype: torch.dtype
) -> list[Tensor]:
    """Queries, keys, values, dt, its bias, and rates from slow to all but instant."""
    (groups, count), (key_size, value_size) = heads, sizes
    shapes = (groups, key_size), (groups, key_size), (count, value_size), (count,)
    rows = [data.normal(tokens, *shape, dtype=dtype) for shape in shapes]
    return [*rows, data.normal(count), data.place(-torch.logspace(-2, 2, count))]


def gated_delta_rule(
    data: Data,
    lengths: tuple[int, ...],
    heads: tuple[int, int],
    sizes: tuple[int, int],
    dtype: torch.dtype = F32,
) -> Trial:
    """`heads` and `sizes` are those of keys and of values."""
    query, key, value, *steps = _scan_inputs(data, sum(lengths), heads, sizes, dtype)
    inputs = query, key, value, data.normal(sum(lengths), heads[1], dtype=dtype), *steps
    return _trial(data, lengths, (heads[1], *sizes), ops.gated_delta_rule, *inputs)


def mamba2_scan(
    data: Data,
    lengths: tuple[int, ...],
    heads: tuple[int, int],
    sizes: tuple[int, int],
    dtype: torch.dtype = F32,
    **limits: float,
) -> Trial:
    c, b, x, *steps = _scan_inputs(data, sum(lengths), heads, sizes, dtype)
    inputs = x, b, c, *steps, data.normal(heads[1])
    return _trial(data, lengths, (heads[1], *sizes), ops.mamba2_scan, *inputs, **limits)


_SCANS: tuple[dict[str, Any], ...] = (
    {},
    {"lengths": ()},
    {"lengths": (1,), "heads": (1, 1), "sizes": (1, 1)},
    {"lengths": (3, 1), "heads": (1, 2), "sizes": (16, 128), "dtype": BF16},
)
_SCAN = {"lengths": _MIXED, "heads": (2, 4), "sizes": (19, 83)}

CASES: tuple[Case, ...] = (
    *variants_of(
        causal_conv1d,
        {"activation": "silu"},
        {"activation": "silu", "lengths": ()},
        {"activation": "silu", "lengths": (1,), "channels": 1},
        {"taps": 3, "gated": True, "dtype": BF16, "lengths": (70, 1)},
        {"taps": 1},
        lengths=_MIXED,
        channels=275,
        taps=4,
    ),
    *variants_of(gated_delta_rule, *_SCANS, **_SCAN),
    *variants_of(mamba2_scan, *_SCANS, {"dt_min": 0.4, "dt_max": 1.1, "lengths": (4,)}, **_SCAN),
)
