"""Mixtures of experts: routing tokens, packing the experts, and running them."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from braze import expr
from braze.backends.base import PackedWeight, QuantizedMatrix, WeightFormat, expert_calls
from braze.backends.base.expert_calls import EXPERT_ALIGNMENT
from braze.errors import ArgumentError, ArgumentTypeError
from braze.ops import checks, dispatch, layout
from braze.ops.matmul import RmsNorm, check_norm, pack_weight

_HIGHEST_ID = 2**31 - 1


class ClampedSwiglu(NamedTuple):
    """gpt-oss's activation, `gate * sigmoid(alpha * gate) * (up + 1)`.

    First `gate` is cut off above `limit`, and `up` on both sides.
    """

    alpha: float = 1.702
    limit: float = 7.0


@dataclass(frozen=True)
class Experts:
    """Gated MLPs as `pack_experts` stacks them: those that are routed to, then the shared ones."""

    gate_up: PackedWeight
    down: PackedWeight
    routed: int
    shared: int

    def __post_init__(self) -> None:
        checks.count("routed", self.routed, low=1)
        checks.count("shared", self.shared, low=0)
        count, up, down = self.routed + self.shared, self.gate_up, self.down
        if not (isinstance(up, PackedWeight) and isinstance(down, PackedWeight)) or (
            (up.gated, up.out_features) != (True, 2 * count * _aligned(down.in_features))
            or (down.gated, down.out_features) != (False, count * _aligned(up.in_features))
        ):
            raise ArgumentError(f"these weights are not {count} experts from pack_experts")

    @property
    def nbytes(self) -> int:
        """The memory that the packed form takes."""
        return self.gate_up.nbytes + self.down.nbytes


def pack_experts(
    gate_up: Tensor | QuantizedMatrix,
    down: Tensor | QuantizedMatrix,
    format: str | WeightFormat | None = None,
    *,
    shared: tuple[Tensor, Tensor] | tuple[QuantizedMatrix, QuantizedMatrix] | None = None,
) -> Experts:
    """Pack `gate_up` [experts, 2 * inner, hidden] (gates first) and the matching `down`.

    `down` is [experts, hidden, inner]. `shared` is the `gate_up` and `down` matrix of an MLP
    of any width that serves every token.

    If all are of `QuantizedMatrix`, the first two dimensions are merged, and each keeps its own
    format. `shared` must then match the others, and be a multiple of `inner` wide.
    """
    if shared is not None and (not isinstance(shared, tuple | list) or len(shared) != 2):
        raise ArgumentTypeError("shared must be a pair of matrices: gate_up and down")
    if isinstance(gate_up, QuantizedMatrix) or isinstance(down, QuantizedMatrix):
        return _pack_quantized([gate_up, down, *(shared or ())], format)
    checks.floats("down", down, ("experts", "hidden", "inner"))
    routed, hidden, inner = down.shape
    checks.floats("gate_up", gate_up, (routed, 2 * inner, hidden))
    if not down.numel():
        raise ArgumentError(f"down has shape {list(down.shape)}; no size may be 0")
    halves = gate_up.detach().reshape(routed, 2, inner, hidden).transpose(0, 1)
    if shared is not None:
        shared_halves, shared_down = _as_experts(shared, hidden, inner)
        halves, down = torch.cat((halves, shared_halves), 1), torch.cat((down, shared_down))
    return Experts(
        pack_weight(_stacked(halves), format, gated=True),
        pack_weight(_stacked(down.detach()), format),
        routed,
        len(down) - routed,
    )


def route(
    logits: Tensor,
    top_k: int,
    *,
    scoring: Literal["softmax", "sigmoid"] = "softmax",
    renormalize: bool = True,
    groups: int = 1,
    top_groups: int = 1,
    bias: Tensor | None = None,
    scale: float = 1.0,
    expert_scales: Tensor | None = None,
    out: Tensor | None = None,
    ids_out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The weights and ids, both [tokens, top_k], of the best experts by `logits` [tokens, experts].

    Experts are chosen by their score plus `bias`, from the best `top_groups` of `groups` equal
    groups. A group counts as its best expert, or with a bias as the sum of its best two. The
    weights are the scores, made to sum to 1 if `renormalize`, times `scale` and the expert's own
    entry of `expert_scales`.
    """
    checks.floats("logits", logits, ("tokens", "experts"))
    tokens, experts = logits.shape
    checks.choice("scoring", scoring, ("softmax", "sigmoid"))
    checks.number("scale", scale)
    for name, count in (("top_k", top_k), ("groups", groups), ("top_groups", top_groups)):
        checks.count(name, count, low=1)
    if experts % groups or top_groups > groups:
        raise ArgumentError(f"{experts} experts cannot give {top_groups} of {groups} equal groups")
    if top_k > (eligible := experts // groups * top_groups):
        raise ArgumentError(f"top_k is {top_k}, but only {eligible} experts can be chosen")
    for name, values in (("bias", bias), ("expert_scales", expert_scales)):
        if values is not None:
            checks.floats(name, values, (experts,))

    call = expert_calls.Route(
        logits=layout.dense(logits),
        bias=layout.optional(bias),
        top_k=top_k,
        groups=groups,
        top_groups=top_groups,
        sigmoid=scoring == "sigmoid",
        renormalize=bool(renormalize),
        scale=float(scale),
        expert_scales=layout.optional(expert_scales),
    )
    shape = tokens, top_k
    outputs = [
        dispatch.Output("out", out, shape, logits.dtype, shape),
        dispatch.Output("ids_out", ids_out, shape, torch.int64, shape),
    ]
    weights, ids = dispatch.run(call, outputs)
    return weights, ids


def moe(
    x: Tensor,
    experts: Experts,
    weights: Tensor,
    ids: Tensor,
    *,
    norm: RmsNorm | None = None,
    activation: str | ClampedSwiglu = "silu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    residual: Tensor | None = None,
    first_expert: int | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`residual` plus the experts that `route` chose, and the shared ones, applied to `norm(x)`.

    `x` is [tokens, hidden]. A token's result does not depend on the other tokens. An id of -1 is
    a choice that another rank serves: it adds nothing and costs nothing. With `first_expert`, the
    ids are global, `experts` holds those from that id on, and all others count as -1.

    The biases are [experts, 2 * inner], gates first, and [experts, hidden].
    """
    if not isinstance(experts, Experts):
        raise ArgumentTypeError(f"experts must come from pack_experts, not be a {type(experts)}")
    hidden = experts.gate_up.in_features
    checks.floats("x", x, ("tokens", hidden))
    checks.indices("ids", ids, (len(x), "top_k"))
    checks.floats("weights", weights, ids.shape)
    if first_expert is not None:
        checks.count("first_expert", first_expert, low=0)
    highest_id = experts.routed - 1 if first_expert is None else _HIGHEST_ID
    checks.within("ids", ids, -1, highest_id)
    _check_bias("gate_up_bias", gate_up_bias, experts, 2 * experts.down.in_features)
    _check_bias("down_bias", down_bias, experts, hidden)
    check_norm(norm, hidden)
    if residual is not None:
        checks.floats("residual", residual, x.shape)

    call = expert_calls.Moe(
        x=layout.dense(x),
        ids=layout.dense(ids),
        weights=layout.dense(weights),
        gate_up=experts.gate_up,
        down=experts.down,
        experts=experts.routed + experts.shared,
        shared=experts.shared,
        first_expert=min(first_expert or 0, _HIGHEST_ID),
        highest_id=highest_id,
        norm_gain=None if norm is None else layout.dense(norm.weight),
        norm_eps=0.0 if norm is None else float(norm.eps),
        gate=_gate(activation),
        residual=layout.optional(residual),
        gate_up_bias=layout.optional(gate_up_bias),
        down_bias=layout.optional(down_bias),
    )
    in_place = [call.x] if call.residual is None else [call.x, call.residual]
    return dispatch.run(call, [dispatch.Output("out", out, x.shape, x.dtype, x.shape)], in_place)[0]


def pack_heads(matrices: Tensor, format: str | WeightFormat) -> PackedWeight:
    """Pack [heads, out, in] for `head_linear`."""
    checks.floats("matrices", matrices, ("heads", "out_features", "in_features"))
    return pack_weight(_stacked(matrices.detach()), format)


def head_linear(
    x: Tensor, weight: PackedWeight, out_features: int, *, out: Tensor | None = None
) -> Tensor:
    """Each head of `x` [tokens, heads, in] times its own matrix: an expert that it always takes."""
    checks.floats("x", x, ("tokens", "heads", weight.in_features))
    checks.count("out_features", out_features, low=1)
    tokens, heads, _ = x.shape
    if weight.gated or weight.out_features != heads * _aligned(out_features):
        raise ArgumentError(f"weight is not {heads} heads of {out_features} rows from pack_heads")
    call, shape = (
        expert_calls.HeadLinear(layout.dense(x), weight, out_features),
        (tokens, heads, out_features),
    )
    return dispatch.run(call, [dispatch.Output("out", out, shape, x.dtype, shape)])[0]


def _check_bias(name: str, bias: Tensor | None, experts: Experts, width: int) -> None:
    if bias is not None:
        checks.floats(name, bias, (experts.routed, width))
        if experts.shared:
            raise ArgumentError(f"{name} cannot be used with experts that were packed with shared=")


def _gate(activation: str | ClampedSwiglu) -> expr.Expr:
    """What an expert makes of the two halves of its first product."""
    gate: expr.Expr = expr.Input(0)
    up: expr.Expr = expr.Input(1)
    if not isinstance(activation, ClampedSwiglu):
        checks.choice("activation", activation, expr.ACTIVATIONS)
        return expr.Apply(activation, (gate,)) * up
    checks.number("activation.alpha", activation.alpha)
    checks.number("activation.limit", activation.limit, low=0)
    numbers = activation.alpha, activation.limit, -activation.limit, 1
    alpha, high, low, one = (expr.Constant(float(each)) for each in numbers)
    gate = expr.Apply("minimum", (gate, high))
    up = expr.Apply("maximum", (expr.Apply("minimum", (up, high)), low))
    return gate * expr.Apply("sigmoid", (gate * alpha,)) * (up + one)


def _aligned(rows: int) -> int:
    return rows + -rows % EXPERT_ALIGNMENT


def _stacked(matrices: Tensor) -> Tensor:
    """[..., rows, columns] as one matrix, in which each starts at an aligned row."""
    padding = -matrices.shape[-2] % EXPERT_ALIGNMENT
    return (F.pad(matrices, (0, 0, 0, padding)) if padding else matrices).flatten(0, -2)


def _pack_quantized(matrices: list[Any], format: str | WeightFormat | None) -> Experts:
    if not all(isinstance(each, QuantizedMatrix) for each in matrices):
        raise ArgumentTypeError("if one matrix of the experts is a QuantizedMatrix, all must be")
    gate_up, down, *shared = matrices
    hidden, inner = gate_up.columns, down.columns
    routed = down.shape[0] // max(hidden, 1)
    if 0 in (routed, hidden, inner) or (gate_up.shape[0], down.shape[0]) != (
        routed * 2 * inner,
        routed * hidden,
    ):
        raise ArgumentError(
            f"gate_up and down have shapes {list(gate_up.shape)} and {list(down.shape)}; they must "
            "be [experts * 2 * inner, hidden] and [experts * hidden, inner]"
        )
    starts = torch.arange(2 * routed, device=down.device).view(routed, 2).T * inner
    if shared:
        width = shared[1].columns
        if width % inner or (shared[0].shape[0], shared[1].shape[0]) != (2 * width, hidden):
            raise ArgumentError(
                f"the shared matrices must be [2 * width, {hidden}] and [{hidden}, width], for a "
                f"width that is a multiple of {inner}"
            )
        firsts = torch.arange(0, 2 * width, inner, device=down.device).view(2, width // inner)
        starts = torch.cat((starts, firsts + gate_up.shape[0]), 1)
        gate_up = QuantizedMatrix.cat([gate_up, shared[0]])
        cuts = (shared[1][:, first : first + inner] for first in range(0, width, inner))
        down = QuantizedMatrix.cat([down, *cuts])

    def stacked(matrix: QuantizedMatrix, starts: Tensor, height: int) -> QuantizedMatrix:
        rows = torch.arange(_aligned(height), device=down.device).clamp(max=height - 1)
        return matrix[(starts.reshape(-1, 1) + rows).flatten()]

    count = starts.shape[1]
    down_starts = torch.arange(count, device=down.device) * hidden
    return Experts(
        pack_weight(stacked(gate_up, starts, inner), format, gated=True),
        pack_weight(stacked(down, down_starts, hidden), format),
        routed,
        count - routed,
    )


def _as_experts(shared: Any, hidden: int, inner: int) -> tuple[Tensor, Tensor]:
    """A gated MLP is the sum of narrower ones, so it can be cut into experts of width `inner`."""
    gate_up, down = shared
    checks.floats("shared down", down, (hidden, "width"))
    width = down.shape[1]
    checks.floats("shared gate_up", gate_up, (2 * width, hidden))
    padding = -width % inner
    count = (width + padding) // inner
    halves = F.pad(gate_up.detach().reshape(2, width, hidden), (0, 0, 0, padding))
    columns = F.pad(down, (0, padding)).reshape(hidden, count, inner)
    return halves.reshape(2, count, inner, hidden), columns.transpose(0, 1)
