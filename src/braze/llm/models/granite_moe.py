"""Granite MoE: Granite, with a mixture of experts in each layer."""

from typing import ClassVar

from braze.llm.layers.blocks import Mlp
from braze.llm.layers.loader import WeightLoader
from braze.llm.models.granite import Granite, GraniteConfig
from braze.llm.models.mixture import MixtureConfig, MixtureDecoder
from braze.llm.sources.config import ModelConfig

_ROUTER = "block_sparse_moe.router.layer.weight"
_EXPERTS = "block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"


class GraniteMoeConfig(GraniteConfig, MixtureConfig):
    pass


class GraniteMoe(Granite[GraniteMoeConfig], MixtureDecoder[GraniteMoeConfig]):
    architectures = ("GraniteMoeForCausalLM",)
    config_type: ClassVar[type[ModelConfig]] = GraniteMoeConfig

    def load_mlp(self, weights: WeightLoader, index: int) -> Mlp:
        scale = self.config.residual_multiplier
        return self.load_mixture(weights, index, _ROUTER, _EXPERTS, scale=scale)
