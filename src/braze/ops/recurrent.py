"""Operators that carry a state along packed sequences: a short convolution, and two scans.

Sequence `s` is in rows `cu_seqlens[s]` up to `cu_seqlens[s + 1]`. It starts from the float32 state
`states[sources[s]]`, or from zeros if that is -1, and leaves its last state in
`states[targets[s]]`. A source may be its own target, and sequences may share a source that is no
target. A sequence with no tokens writes no state. Gradients do not pass through `states`.
"""

import math

import torch
from torch import Tensor

from braze import expr
from braze.backends.base.recurrent_calls import CausalConv, Scan, Sequences
from braze.errors import ArgumentError
from braze.ops import checks, dispatch, layout
from braze.ops.attention import _check_starts

MOST_TAPS = 64
"""Kernels have code for each tap."""


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    states: Tensor,
    cu_seqlens: Tensor,
    sources: Tensor,
    targets: Tensor,
    *,
    activation: str | None = None,
    input_gate: Tensor | None = None,
    output_gate: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`output_gate * activation(conv(x * input_gate) + bias)`, for `x` [tokens, channels].

    The convolution is depthwise. `weight` is [channels, taps], and its last tap meets the token
    itself; it costs a copy unless its first dimension is the dense one. `states` are
    [pages, taps - 1, channels].
    """
    checks.floats("x", x, ("tokens", "channels"))
    channels = x.shape[1]
    checks.floats("weight", weight, (channels, "taps"))
    if not 1 <= weight.shape[1] <= MOST_TAPS:
        raise ArgumentError(f"weight has {weight.shape[1]} taps; it must have 1 to {MOST_TAPS}")
    if bias is not None:
        checks.floats("bias", bias, (channels,))
    for name, gate in (("input_gate", input_gate), ("output_gate", output_gate)):
        if gate is not None:
            checks.floats(name, gate, x.shape)
    checks.choice("activation", activation, (None, *expr.ACTIVATIONS))
    _check_states(states, weight.shape[1] - 1, channels)

    call = CausalConv(
        sequences=_sequences(cu_seqlens, sources, targets, len(x), len(states)),
        x=layout.dense(x),
        weight=layout.dense(weight.T),
        bias=layout.optional(bias),
        input_gate=layout.optional(input_gate),
        output_gate=layout.optional(output_gate),
        activation=activation,
        states=states,
    )
    return _run(call, x, out)


def gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    beta: Tensor,
    dt: Tensor,
    dt_bias: Tensor,
    rate: Tensor,
    states: Tensor,
    cu_seqlens: Tensor,
    sources: Tensor,
    targets: Tensor,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Gated DeltaNet's linear attention.

    For each token and head:

        state *= exp(rate * softplus(dt + dt_bias))
        state += outer(key, sigmoid(beta) * (value - key @ state))
        result = query @ state / sqrt(key_size)

    `query` and `key` are [tokens, groups, key_size], and are brought to length 1 first. `value` is
    [tokens, heads, value_size], and neighbouring heads share a group. `beta` and `dt` are
    [tokens, heads]. `dt_bias` and `rate`, which is `-exp(A_log)`, are [heads]. `states` are
    [pages, heads, key_size, value_size].
    """
    _check_scan({"query": query, "key": key, "value": value}, dt, dt_bias, rate, states)
    checks.floats("beta", beta, dt.shape)
    sequences = _sequences(cu_seqlens, sources, targets, len(value), len(states))

    query, key, value, dt, beta, dt_bias, rate = map(
        layout.dense, (query, key, value, dt, beta, dt_bias, rate)
    )
    call = Scan(query, key, value, dt, beta, dt_bias, rate, None, 0.0, math.inf, states, sequences)
    return _run(call, value, out)


def mamba2_scan(
    x: Tensor,
    b: Tensor,
    c: Tensor,
    dt: Tensor,
    dt_bias: Tensor,
    rate: Tensor,
    skip: Tensor,
    states: Tensor,
    cu_seqlens: Tensor,
    sources: Tensor,
    targets: Tensor,
    *,
    dt_min: float = 0.0,
    dt_max: float | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Mamba-2's selective scan.

    For each token and head:

        step = clamp(softplus(dt + dt_bias), dt_min, dt_max)
        state = exp(rate * step) * state + outer(b, step * x)
        result = c @ state + skip * x

    `x` is [tokens, heads, size], and `b` and `c` are [tokens, groups, state_size]; neighbouring
    heads share a group. `dt` is [tokens, heads]. `dt_bias`, `skip` (Mamba's D) and `rate` (its A,
    `-exp(A_log)`) are [heads]. `states` are [pages, heads, state_size, size].
    """
    _check_scan({"c": c, "b": b, "x": x}, dt, dt_bias, rate, states)
    checks.floats("skip", skip, rate.shape)
    checks.number("dt_min", dt_min, low=0)
    if dt_max is not None:
        checks.number("dt_max", dt_max, low=dt_min)
    sequences = _sequences(cu_seqlens, sources, targets, len(x), len(states))

    limits = float(dt_min), math.inf if dt_max is None else float(dt_max)
    c, b, x, dt, dt_bias, rate, skip = map(layout.dense, (c, b, x, dt, dt_bias, rate, skip))
    return _run(Scan(c, b, x, dt, None, dt_bias, rate, skip, *limits, states, sequences), x, out)


def _run(call: CausalConv | Scan, like: Tensor, out: Tensor | None) -> Tensor:
    [result] = dispatch.run(call, [dispatch.Output("out", out, like.shape, like.dtype, like.shape)])
    torch.autograd.graph.increment_version(call.states)
    return result


def _check_scan(
    named: dict[str, Tensor], dt: Tensor, dt_bias: Tensor, rate: Tensor, states: Tensor
) -> None:
    """`named` are the queries, keys and values, under the operator's names for them."""
    (query_name, query), (key_name, key), (value_name, value) = named.items()
    checks.floats(value_name, value, ("tokens", "heads", "size"))
    tokens, heads, value_size = value.shape
    checks.floats(key_name, key, (tokens, "groups", "size"))
    checks.floats(query_name, query, key.shape)
    _, groups, key_size = key.shape
    if not key_size:
        raise ArgumentError(f"{key_name} must have a size of at least 1")
    if not groups or heads % groups:
        raise ArgumentError(
            f"{value_name} has {heads} heads, "
            f"which is not a multiple of the {groups} groups of {key_name}"
        )
    checks.floats("dt", dt, (tokens, heads))
    checks.floats("dt_bias", dt_bias, (heads,))
    checks.floats("rate", rate, (heads,))
    _check_states(states, heads, key_size, value_size)


def _check_states(states: Tensor, *shape: int) -> None:
    """A narrower dtype would make results depend on where a sequence was cut."""
    checks.tensor("states", states, (torch.float32,), ("pages", *shape))
    if not states[:1].is_contiguous() or layout.repeats_elements(states):
        raise ArgumentError(
            f"states has strides {list(states.stride())}; each page must be contiguous, "
            "and apart from the others"
        )


def _sequences(
    cu_seqlens: Tensor, sources: Tensor, targets: Tensor, tokens: int, pages: int
) -> Sequences:
    checks.indices("sources", sources, ("sequences",))
    checks.indices("targets", targets, sources.shape)
    _check_starts("cu_seqlens", cu_seqlens, len(sources) + 1, tokens)
    if len(targets) > pages:
        raise ArgumentError(f"{len(targets)} sequences need a page each, but states has {pages}")
    checks.within("sources", sources, -1, pages - 1)
    checks.within("targets", targets, 0, pages - 1)
    if checks.may_read(targets):
        writers = {page: sequence for sequence, page in enumerate(targets.tolist())}
        if len(writers) < len(targets):
            raise ArgumentError("targets names the same page for two sequences")
        for sequence, page in enumerate(sources.tolist()):
            if writers.get(page, sequence) != sequence:
                raise ArgumentError(
                    f"page {page} is the source of sequence {sequence}, "
                    f"and the target of sequence {writers[page]}"
                )
    return Sequences(*map(layout.dense, (cu_seqlens, sources, targets)))
