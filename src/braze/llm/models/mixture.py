"""What the mixtures of experts share."""

from dataclasses import dataclass
from typing import Self, TypeVar

import torch
from pydantic import AliasChoices, Field, PositiveInt, model_validator

from braze import ops
from braze.llm.models.decoder import Decoder
from braze.llm.models.layers import Activations
from braze.llm.scheduler import MAX_STEP_TOKENS
from braze.llm.sources.config import Activation, ModelConfig
from braze.llm.weights import WeightLoader


class MixtureConfig(ModelConfig):
    num_experts: PositiveInt = Field(
        validation_alias=AliasChoices("num_local_experts", "num_experts")
    )
    num_experts_per_tok: PositiveInt

    @model_validator(mode="after")
    def _check_experts(self) -> Self:
        if self.num_experts_per_tok > self.num_experts:
            raise ValueError(f"num_experts_per_tok must be at most the {self.num_experts} experts")
        return self

    @property
    def expert_width(self) -> int:
        return self.intermediate_size

    @property
    def stacked_weights(self) -> int:
        return 3 * self.num_experts * self.hidden_size * self.expert_width

    def mlp_weights(self, layer: int) -> int:
        chosen = 3 * self.num_experts_per_tok * self.expert_width
        return self.hidden_size * (self.num_experts + chosen)


@dataclass(frozen=True, slots=True)
class Routing:
    """Buffers with a row for each token of a step. Every layer reuses them."""

    logits: torch.Tensor
    weights: torch.Tensor
    ids: torch.Tensor


@dataclass(frozen=True, slots=True)
class Mixture:
    norm: ops.RmsNorm
    router: ops.PackedWeight
    experts: ops.Experts
    routing: Routing
    activation: Activation
    renormalize: bool = True
    scale: float = 1.0

    def __call__(self, x: Activations) -> None:
        """Add the block's result to `hidden`."""
        self.apply(x.hidden, residual=x.hidden, out=x.hidden)

    def apply(self, hidden: torch.Tensor, residual: torch.Tensor | None, out: torch.Tensor) -> None:
        rows, routing = len(hidden), self.routing
        logits = ops.linear(hidden, self.router, norm=self.norm, out=routing.logits[:rows])
        weights, ids = ops.route(
            logits,
            routing.ids.shape[1],
            renormalize=self.renormalize,
            scale=self.scale,
            out=routing.weights[:rows],
            ids_out=routing.ids[:rows],
        )
        ops.moe(
            hidden,
            self.experts,
            weights,
            ids,
            norm=self.norm,
            activation=self.activation,
            residual=residual,
            out=out,
        )

    @property
    def weight_bytes(self) -> int:
        top_k = self.routing.ids.shape[1]
        return self.router.nbytes + self.experts.nbytes * top_k // self.experts.routed


Config = TypeVar("Config", bound=MixtureConfig)


class MixtureDecoder(Decoder[Config]):
    def __init__(self, config: Config, weights: WeightLoader, max_model_len: int) -> None:
        def buffer(width: int, dtype: torch.dtype) -> torch.Tensor:
            return torch.empty(MAX_STEP_TOKENS, width, dtype=dtype, device=weights.device)

        self._routing = Routing(
            logits=buffer(config.num_experts, torch.float32),
            weights=buffer(config.num_experts_per_tok, torch.float32),
            ids=buffer(config.num_experts_per_tok, torch.int64),
        )
        super().__init__(config, weights, max_model_len)

    def load_mixture(
        self, weights: WeightLoader, index: int, router: str, experts: tuple[str, ...]
    ) -> Mixture:
        """Names are within the layer; `WeightLoader.experts` explains those of the experts."""
        config, layer = self.config, f"model.layers.{index}"
        count, hidden = config.num_experts, config.hidden_size
        # transformers can also save these families under the names that it holds them by.
        for block, its_router in (("mlp", "gate"), ("block_sparse_moe", "router")):
            if f"{layer}.{block}.experts.gate_up_proj" in weights.checkpoint:
                experts = f"{block}.experts.gate_up_proj", f"{block}.experts.down_proj"
                router = f"{block}.{its_router}.weight"
        names = [f"{layer}.{name}" for name in experts]
        return Mixture(
            norm=self.load_norm(weights, f"{layer}.post_attention_layernorm"),
            # Never quantised: a small error here would choose another expert.
            router=ops.pack_weight(weights.read(f"{layer}.{router}", count, hidden), "none"),
            experts=weights.experts(names, count, hidden, config.expert_width),
            routing=self._routing,
            activation=config.hidden_act,
        )
