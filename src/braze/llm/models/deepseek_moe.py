"""DeepSeek-V3's mixture, which GLM shares: dense first layers, sigmoid routing, shared experts."""

from typing import Any, Literal, Self, TypeVar

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveInt, model_validator

from braze.llm.layers.blocks import Mlp
from braze.llm.layers.loader import WeightLoader
from braze.llm.models.decoder import MtpNames
from braze.llm.models.mixture import EACH_EXPERT, MixtureConfig, MixtureDecoder
from braze.llm.sources.config import ModelConfig, Positive

# Where null does not mean the default.
_NULLS = {
    "q_lora_rank": 0,
    "n_shared_experts": 0,
    "norm_topk_prob": False,
    "rope_interleave": False,
}
_MOST_MTP_LAYERS = 64


class DeepseekMoeConfig(MixtureConfig):
    moe_intermediate_size: PositiveInt
    n_shared_experts: NonNegativeInt = 1
    first_k_dense_replace: NonNegativeInt = 3
    n_group: PositiveInt = 8
    topk_group: PositiveInt = 4
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 2.5
    num_mtp_layers: NonNegativeInt = Field(
        1,
        le=_MOST_MTP_LAYERS,
        validation_alias=AliasChoices("num_nextn_predict_layers", "num_mtp_layers"),
    )
    # transformers ignores these, but the code that comes with the checkpoints does not.
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    moe_layer_freq: Literal[1] = 1

    @classmethod
    def rewrite(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return fields | {
            name: value for name, value in _NULLS.items() if fields.get(name, 0) is None
        }

    @model_validator(mode="after")
    def _check_groups(self) -> Self:
        size, left_over = divmod(self.num_experts, self.n_group)
        if left_over or self.topk_group > self.n_group:
            raise ValueError(
                f"{self.num_experts} experts cannot give {self.topk_group} (topk_group) of "
                f"{self.n_group} (n_group) equal groups"
            )
        if self.num_experts_per_tok > (eligible := size * self.topk_group):
            raise ValueError(
                f"num_experts_per_tok must be at most the {eligible} experts of the chosen groups"
            )
        return self

    @property
    def expert_width(self) -> int:
        return self.moe_intermediate_size

    @property
    def shared_width(self) -> int:
        return self.n_shared_experts * self.moe_intermediate_size

    def mlp_weights(self, layer: int) -> int:
        if layer < self.first_k_dense_replace:
            return ModelConfig.mlp_weights(self, layer)
        return super().mlp_weights(layer) + 3 * self.hidden_size * self.shared_width


Config = TypeVar("Config", bound=DeepseekMoeConfig)


class DeepseekMoeDecoder(MixtureDecoder[Config]):
    @classmethod
    def ignored_weights(cls, config: Config) -> tuple[str, ...]:
        """The layers for multi-token prediction follow the model's own."""
        first = config.num_hidden_layers
        return tuple(f"model.layers.{first + n}." for n in range(config.num_mtp_layers))

    @classmethod
    def mtp_names(cls, config: Config) -> MtpNames | None:
        layer = f"model.layers.{config.num_hidden_layers}."
        parts = (layer + each for each in ("enorm", "hnorm", "eh_proj", "shared_head.norm"))
        return MtpNames(layer, *parts) if config.num_mtp_layers else None

    def load_mlp(self, weights: WeightLoader, index: int) -> Mlp:
        config = self.config
        if index < config.first_k_dense_replace:
            return super().load_mlp(weights, index)
        correction = f"model.layers.{index}.mlp.gate.e_score_correction_bias"
        routed = self.load_mixture(
            weights,
            index,
            "mlp.gate.weight",
            EACH_EXPERT,
            scoring="sigmoid",
            correction_bias=weights.read(correction, config.num_experts).float(),
            groups=config.n_group,
            top_groups=config.topk_group,
            renormalize=config.norm_topk_prob,
            scale=config.routed_scaling_factor,
        )
        if not config.shared_width:
            return routed
        return self.add_shared_expert(
            weights, index, routed, "mlp.shared_experts", config.shared_width
        )
