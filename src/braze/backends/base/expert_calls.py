"""The calls of mixtures of experts. What `calls` promises holds for these too."""

from dataclasses import dataclass

from torch import Tensor

from braze.backends.base.calls import Call
from braze.backends.base.weights import PackedWeight
from braze.expr import Expr

EXPERT_ALIGNMENT = 64
"""Each expert's rows in a stacked matrix are padded to a multiple of this; no result uses those."""


@dataclass(frozen=True)
class Route(Call):
    """For each row of `logits` [tokens, experts], the weights and ids of its best `top_k`.

    Only experts in the best `top_groups` of `groups` equal groups can be chosen. `bias` counts in
    the choice but not in the weights, and `expert_scales` in the weights only. Ties go to the
    lower id.
    """

    logits: Tensor
    bias: Tensor | None
    top_k: int
    groups: int
    top_groups: int
    sigmoid: bool
    renormalize: bool
    scale: float
    expert_scales: Tensor | None


@dataclass(frozen=True)
class Moe(Call):
    """`residual` plus each token's experts `ids` [tokens, top_k], times their `weights`.

    `gate_up` stacks the gates of all experts and then what those multiply, and `gate` combines
    the two. `down` stacks their output matrices. Of the `experts`, the last `shared` serve every
    token with a weight of 1. The others have the ids from `first_expert` on, and any other id from
    -1 to `highest_id` adds nothing, whatever its weight. The output may be `x` or `residual`.

    A bias has a row for each expert, which is added to its product: gates first, and unpadded.
    """

    x: Tensor
    ids: Tensor
    weights: Tensor
    gate_up: PackedWeight
    down: PackedWeight
    experts: int
    shared: int
    first_expert: int
    highest_id: int
    norm_gain: Tensor | None
    norm_eps: float
    gate: Expr
    residual: Tensor | None
    gate_up_bias: Tensor | None
    down_bias: Tensor | None


@dataclass(frozen=True)
class HeadLinear(Call):
    """Each head of `x` [tokens, heads, in] times its own matrix. `weight` stacks them as experts.

    The output is [tokens, heads, `out_features`].
    """

    x: Tensor
    weight: PackedWeight
    out_features: int


@dataclass(frozen=True)
class ScaledSum(Call):
    """`x * scale + residual`, for `x` [rows, width]. The output may be either input."""

    x: Tensor
    residual: Tensor | None
    scale: float
