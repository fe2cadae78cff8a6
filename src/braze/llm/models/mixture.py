"""What the mixtures of experts share."""

from typing import Any, Self, TypeVar

from pydantic import AliasChoices, Field, PositiveInt, model_validator

from braze.llm.layers.blocks import Mlp
from braze.llm.layers.loader import WeightLoader
from braze.llm.layers.mixture import Routed, Router, SharedGate, WithSharedExpert
from braze.llm.models.decoder import Decoder
from braze.llm.sources.config import ModelConfig

# As GGUF files hold the experts of every family.
_STACKS = tuple(f"mlp.experts.{name}_proj" for name in ("gate", "up", "down"))
EACH_EXPERT = tuple(f"mlp.experts.{{}}.{name}_proj.weight" for name in ("gate", "up", "down"))


class MixtureConfig(ModelConfig):
    num_experts: PositiveInt = Field(
        validation_alias=AliasChoices("num_local_experts", "num_experts", "n_routed_experts")
    )
    num_experts_per_tok: PositiveInt

    @model_validator(mode="after")
    def _check_experts(self) -> Self:
        if 0 < self.num_experts < self.num_experts_per_tok:
            raise ValueError(f"num_experts_per_tok must be at most the {self.num_experts} experts")
        return self

    @property
    def expert_width(self) -> int:
        return self.intermediate_size

    @property
    def routed_experts(self) -> tuple[int, int]:
        return (self.num_experts, self.expert_width) if self.num_experts else (0, 0)

    def mlp_weights(self, layer: int) -> int:
        chosen = 3 * self.num_experts_per_tok * self.expert_width
        return self.hidden_size * (self.num_experts + chosen)


Config = TypeVar("Config", bound=MixtureConfig)


class MixtureDecoder(Decoder[Config]):
    def load_mixture(
        self,
        weights: WeightLoader,
        index: int,
        router: str,
        experts: tuple[str, ...],
        **routing: Any,
    ) -> Routed:
        """Names are within the layer, as `StoredExperts` takes them. `routing` is for `Router`."""
        config, layer = self.config, f"model.layers.{index}"
        # transformers can also save these families under the names that it holds them by.
        for block, its_router in (("mlp", "gate"), ("block_sparse_moe", "router")):
            if f"{layer}.{block}.experts.gate_up_proj" in weights.checkpoint:
                experts = f"{block}.experts.gate_up_proj", f"{block}.experts.down_proj"
                router = f"{block}.{its_router}.weight"
        if f"{layer}.{_STACKS[0]}" in weights.checkpoint:
            experts, router = _STACKS, "mlp.gate.weight"
        matrix = weights.router(f"{layer}.{router}", config.num_experts, config.hidden_size)
        return weights.mixture(
            index,
            [f"{layer}.{name}" for name in experts],
            config.expert_width,
            self.load_norm(weights, f"{layer}.post_attention_layernorm"),
            Router(matrix, config.num_experts_per_tok, **routing),
            config.hidden_act,
        )

    def add_shared_expert(
        self,
        weights: WeightLoader,
        index: int,
        routed: Mlp,
        name: str,
        width: int,
        gate: str | None = None,
    ) -> Mlp:
        """`routed`, and the MLP `name` of the same layer, weighed by the sigmoid of `gate`."""
        shared = self.load_gated_mlp(weights, index, "post_attention_layernorm", width, name)
        if gate is None:
            return WithSharedExpert(routed, shared)
        weight = weights.router(f"model.layers.{index}.{gate}.weight", 1, self.config.hidden_size)
        return WithSharedExpert(
            routed, shared, SharedGate(weight, self.buffers.get("shared gate", 1))
        )
