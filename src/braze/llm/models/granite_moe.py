"""Granite MoE: a mixture of experts, with a multiplier on each path."""

from dataclasses import replace

from braze import ops
from braze.llm.layers.attention import Attention
from braze.llm.layers.blocks import Mlp
from braze.llm.layers.loader import WeightLoader
from braze.llm.models.mixture import MixtureConfig, MixtureDecoder
from braze.llm.sources.config import Positive

_ROUTER = "block_sparse_moe.router.layer.weight"
_EXPERTS = "block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"


class GraniteMoeConfig(MixtureConfig):
    embedding_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0

    @property
    def embedding_scale(self) -> float:
        return self.embedding_multiplier


class GraniteMoe(MixtureDecoder[GraniteMoeConfig]):
    architectures = ("GraniteMoeForCausalLM",)
    config_type = GraniteMoeConfig

    def __init__(self, config: GraniteMoeConfig, weights: WeightLoader, max_model_len: int) -> None:
        super().__init__(config, weights, max_model_len)
        self.norm = ops.RmsNorm(self.norm.weight / config.logits_scaling, self.norm.eps)

    def load_attention(self, weights: WeightLoader, index: int) -> Attention:
        attention = super().load_attention(weights, index)
        output = replace(attention.output, scale=self.config.residual_multiplier)
        return replace(attention, output=output, scale=self.config.attention_multiplier)

    def load_mlp(self, weights: WeightLoader, index: int) -> Mlp:
        scale = self.config.residual_multiplier
        return self.load_mixture(weights, index, _ROUTER, _EXPERTS, scale=scale)
