"""GLM-4.5 and later: DeepSeek-V3's mixture, and attention that rotates half of each head."""

from dataclasses import replace

from pydantic import NonNegativeInt, PositiveInt

from braze.llm.layers.attention import Attention
from braze.llm.layers.loader import WeightLoader
from braze.llm.models.deepseek_moe import DeepseekMoeConfig, DeepseekMoeDecoder
from braze.llm.sources.config import Positive


class Glm4MoeConfig(DeepseekMoeConfig):
    default_partial_rotary_factor = 0.5

    num_key_value_heads: PositiveInt = 8
    rms_norm_eps: Positive = 1e-5
    use_qk_norm: bool = False
    first_k_dense_replace: NonNegativeInt = 1
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1
    routed_scaling_factor: Positive = 1.0

    @property
    def output_bias(self) -> bool:
        return False


class Glm4Moe(DeepseekMoeDecoder[Glm4MoeConfig]):
    architectures = ("Glm4MoeForCausalLM",)
    config_type = Glm4MoeConfig

    def load_attention(self, weights: WeightLoader, index: int) -> Attention:
        name, size = f"model.layers.{index}.self_attn", self.config.head_dim
        names = ("q_norm", "k_norm") if self.config.use_qk_norm else ()
        norms = [self.load_norm(weights, f"{name}.{each}", size) for each in names]
        return replace(super().load_attention(weights, index), head_norms=norms)
