"""Granite: Llama, with a multiplier on each path."""

from dataclasses import replace
from typing import ClassVar, TypeVar

from braze import ops
from braze.llm.layers.attention import Attention
from braze.llm.layers.blocks import GatedMlp
from braze.llm.layers.loader import WeightLoader
from braze.llm.models.decoder import Decoder
from braze.llm.sources.config import ModelConfig, Positive


class GraniteConfig(ModelConfig):
    embedding_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0

    @property
    def embedding_scale(self) -> float:
        return self.embedding_multiplier


Config = TypeVar("Config", bound=GraniteConfig)


class Granite(Decoder[Config]):
    architectures: ClassVar[tuple[str, ...]] = ("GraniteForCausalLM",)
    config_type: ClassVar[type[ModelConfig]] = GraniteConfig

    def __init__(self, config: Config, weights: WeightLoader, max_model_len: int) -> None:
        super().__init__(config, weights, max_model_len)
        self.norm = ops.RmsNorm(self.norm.weight / config.logits_scaling, self.norm.eps)

    def load_attention(self, weights: WeightLoader, index: int) -> Attention:
        attention = super().load_attention(weights, index)
        output = replace(attention.output, scale=self.config.residual_multiplier)
        return replace(attention, output=output, scale=self.config.attention_multiplier)

    def load_gated_mlp(
        self, weights: WeightLoader, index: int, norm: str, width: int = 0, module: str = "mlp"
    ) -> GatedMlp:
        mlp = super().load_gated_mlp(weights, index, norm, width, module)
        return replace(mlp, down=replace(mlp.down, scale=self.config.residual_multiplier))
