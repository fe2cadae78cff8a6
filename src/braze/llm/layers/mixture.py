"""A mixture of experts."""

from dataclasses import dataclass

import torch

from braze import ops
from braze.llm.layers.buffers import Buffers
from braze.llm.limits import MAX_STEP_TOKENS
from braze.llm.sources.config import Activation


@dataclass(frozen=True, slots=True)
class Router:
    """Picks `top_k` experts for each token, and weighs them."""

    weight: ops.PackedWeight
    top_k: int
    renormalize: bool = True
    scale: float = 1.0


@dataclass(frozen=True, slots=True)
class Mixture:
    norm: ops.RmsNorm
    router: Router
    experts: ops.Experts
    activation: Activation
    buffers: Buffers
    first_expert: int | None = None  # if it holds only a run of those that the router knows
    most_rows: int = MAX_STEP_TOKENS

    @property
    def weight_bytes(self) -> int:
        router = self.router
        return router.weight.nbytes + self.experts.nbytes * router.top_k // router.weight.shape[0]

    def __call__(self, hidden: torch.Tensor) -> None:
        self.apply(hidden, residual=hidden, out=hidden)

    def apply(self, hidden: torch.Tensor, residual: torch.Tensor | None, out: torch.Tensor) -> None:
        def buffer(name: str, width: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
            return self.buffers.get(name, width, dtype, self.most_rows)[: len(hidden)]

        router = self.router
        logits = buffer("router logits", router.weight.out_features)
        weights, ids = ops.route(
            ops.linear(hidden, router.weight, norm=self.norm, out=logits),
            router.top_k,
            renormalize=router.renormalize,
            scale=router.scale,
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
            first_expert=self.first_expert,
            residual=residual,
            out=out,
        )
