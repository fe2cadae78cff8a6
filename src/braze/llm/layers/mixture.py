"""A mixture of experts."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal, NamedTuple, Protocol

import torch

from braze import ops
from braze.llm.layers.blocks import GatedMlp, Mlp
from braze.llm.layers.buffers import Buffers
from braze.llm.limits import MAX_STEP_TOKENS
from braze.llm.sources.config import Activation
from braze.ops import formulas


class Routed(Mlp, Protocol):
    """A mixture, wherever its experts are held."""

    def compute(self, hidden: torch.Tensor, out: torch.Tensor) -> None:
        """Write the block's result to `out`, in place of adding it to `hidden`."""


@dataclass(frozen=True, slots=True)
class Router:
    """Picks `top_k` experts for each token, and weighs them. `ops.route` explains how."""

    weight: ops.PackedWeight
    top_k: int
    renormalize: bool = True
    scale: float = 1.0
    _: KW_ONLY
    norm: ops.RmsNorm | None = None  # if not the experts'
    bias: torch.Tensor | None = None  # of the logits
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    correction_bias: torch.Tensor | None = None  # counts in the choice, but not in the weights
    groups: int = 1
    top_groups: int = 1
    expert_scales: torch.Tensor | None = None


@dataclass(frozen=True, slots=True)
class Mixture:
    norm: ops.RmsNorm
    router: Router
    experts: ops.Experts
    activation: Activation | ops.ClampedSwiglu
    buffers: Buffers
    gate_up_bias: torch.Tensor | None = None
    down_bias: torch.Tensor | None = None
    first_expert: int | None = None  # if it holds only a run of those that the router knows
    most_rows: int = MAX_STEP_TOKENS

    @property
    def weight_bytes(self) -> int:
        router = self.router
        return router.weight.nbytes + self.experts.nbytes * router.top_k // router.weight.shape[0]

    def __call__(self, hidden: torch.Tensor) -> None:
        self._apply(hidden, residual=hidden, out=hidden)

    def compute(self, hidden: torch.Tensor, out: torch.Tensor) -> None:
        self._apply(hidden, residual=None, out=out)

    def _apply(
        self, hidden: torch.Tensor, residual: torch.Tensor | None, out: torch.Tensor
    ) -> None:
        def buffer(name: str, width: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
            return self.buffers.get(name, width, dtype, self.most_rows)[: len(hidden)]

        router = self.router
        logits = buffer("router logits", router.weight.out_features)
        ops.linear(hidden, router.weight, router.bias, norm=router.norm or self.norm, out=logits)
        weights, ids = ops.route(
            logits,
            router.top_k,
            scoring=router.scoring,
            renormalize=router.renormalize,
            groups=router.groups,
            top_groups=router.top_groups,
            bias=router.correction_bias,
            scale=router.scale,
            expert_scales=router.expert_scales,
            out=buffer("expert weights", router.top_k),
            ids_out=buffer("expert ids", router.top_k, torch.int64),
        )
        ops.moe(
            hidden,
            self.experts,
            weights,
            ids,
            norm=self.norm,
            activation=self.activation,
            gate_up_bias=self.gate_up_bias,
            down_bias=self.down_bias,
            first_expert=self.first_expert,
            residual=residual,
            out=out,
        )


class SharedGate(NamedTuple):
    """Weighs a shared expert by the sigmoid of one logit for each token."""

    weight: ops.PackedWeight
    logits: torch.Tensor  # a buffer


@dataclass(frozen=True, slots=True)
class WithSharedExpert:
    """A mixture, and beside it an MLP that serves every token.

    That stays out of the experts' stack, so it has its own format and adapters, and replicas that
    share out the experts each run it on their own tokens.
    """

    routed: Mlp
    shared: GatedMlp
    gate: SharedGate | None = None

    @property
    def weight_bytes(self) -> int:
        gate = 0 if self.gate is None else self.gate.weight.nbytes
        return self.routed.weight_bytes + self.shared.weight_bytes + gate

    def __call__(self, hidden: torch.Tensor) -> None:
        shared, inner = self.shared, self.shared.inner[: len(hidden)]
        shared.gate_up(hidden, inner, norm=shared.norm, activation=shared.activation)
        if self.gate is not None:
            logits = self.gate.logits[: len(hidden)]
            ops.linear(hidden, self.gate.weight, norm=shared.norm, out=logits)
            formulas.sigmoid_gated(inner, logits, out=inner)
        self.routed(hidden)  # Both read `hidden` before either adds to it.
        shared.down(inner, hidden)
