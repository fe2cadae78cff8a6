"""Qwen3-MoE: Qwen3's attention, with a mixture of experts in all layers or in some."""

from pydantic import PositiveInt

from braze.llm.layers.blocks import Mlp
from braze.llm.layers.loader import WeightLoader
from braze.llm.models.mixture import EACH_EXPERT, MixtureConfig, MixtureDecoder
from braze.llm.models.qwen2 import QwenConfig
from braze.llm.sources.config import ModelConfig


class Qwen3MoeConfig(MixtureConfig, QwenConfig):
    has_head_norms = True

    num_key_value_heads: PositiveInt = 4
    moe_intermediate_size: PositiveInt
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: tuple[int, ...] = ()

    def slides(self, layer: int) -> bool:
        return True

    def is_sparse(self, layer: int) -> bool:
        return layer not in self.mlp_only_layers and (layer + 1) % self.decoder_sparse_step == 0

    @property
    def expert_width(self) -> int:
        return self.moe_intermediate_size

    def mlp_weights(self, layer: int) -> int:
        return (MixtureConfig if self.is_sparse(layer) else ModelConfig).mlp_weights(self, layer)


class Qwen3Moe(MixtureDecoder[Qwen3MoeConfig]):
    architectures = ("Qwen3MoeForCausalLM",)
    config_type = Qwen3MoeConfig

    def load_mlp(self, weights: WeightLoader, index: int) -> Mlp:
        if not self.config.is_sparse(index):
            return super().load_mlp(weights, index)
        renormalize = self.config.norm_topk_prob
        return self.load_mixture(
            weights, index, "mlp.gate.weight", EACH_EXPERT, renormalize=renormalize
        )
