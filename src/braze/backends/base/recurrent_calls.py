"""The calls that carry a state along each sequence. What `calls` promises holds for them too."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from braze.backends.base.calls import Call

L2_NORM_EPS = 1e-6
"""What the delta rule adds to the squared length of a query or key."""


class Sequences(NamedTuple):
    """Packed sequences, and the pages of their states. One with no tokens writes no state.

    A sequence's source may be its own target, but is no other's. Targets are distinct.
    """

    starts: Tensor  # [sequences + 1]
    sources: Tensor  # [sequences]: the state before the first token, or -1 for zeros
    targets: Tensor  # [sequences]: the state after the last


@dataclass(frozen=True)
class CausalConv(Call):
    """`output_gate * activation(conv(x * input_gate) + bias)`, each channel by itself.

    `x` and the gates are [tokens, channels], and `weight` is [taps, channels]. `states`
    [pages, taps - 1, channels] hold the latest gated inputs. In both, the oldest comes first.
    """

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    input_gate: Tensor | None
    output_gate: Tensor | None
    activation: str | None
    states: Tensor
    sequences: Sequences


@dataclass(frozen=True)
class Scan(Call):
    """The Mamba-2 scan or, with `beta`, the gated delta rule.

    For each token and head:

        step = clamp(softplus(dt + dt_bias), dt_min, dt_max)
        state *= exp(step * rate)
        state += outer(key, step * value)  # Mamba-2, or else
        state += outer(key, sigmoid(beta) * (value - key @ state))  # the delta rule
        result = query @ state + skip * value

    The delta rule first brings keys to length 1, and queries to length `key_size ** -0.5`.
    """

    query: Tensor  # [tokens, groups, key_size]; neighbouring heads share a group
    key: Tensor
    value: Tensor  # [tokens, heads, value_size]
    dt: Tensor  # [tokens, heads]
    beta: Tensor | None
    dt_bias: Tensor  # [heads]
    rate: Tensor
    skip: Tensor | None
    dt_min: float
    dt_max: float
    states: Tensor  # [pages, heads, key_size, value_size]
    sequences: Sequences
