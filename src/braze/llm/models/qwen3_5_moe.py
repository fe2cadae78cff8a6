"""Qwen3.5-MoE's language model: Qwen3.5, with routed experts and a gated shared one."""

from typing import Literal

from pydantic import Field, PositiveInt

from braze.llm.layers.blocks import Mlp
from braze.llm.layers.loader import WeightLoader
from braze.llm.models.mixture import EACH_EXPERT, MixtureConfig, MixtureDecoder
from braze.llm.models.qwen3_5 import Qwen35, Qwen35Config


class Qwen35MoeConfig(Qwen35Config, MixtureConfig):
    num_key_value_heads: PositiveInt = 2
    moe_intermediate_size: PositiveInt = 512
    # The only dense MLP is the shared expert.
    intermediate_size: PositiveInt = Field(512, validation_alias="shared_expert_intermediate_size")
    # Qwen3-MoE's switches, of which transformers knows only these values here.
    norm_topk_prob: Literal[True] = True
    decoder_sparse_step: Literal[1] = 1
    mlp_only_layers: tuple[()] = ()

    @property
    def expert_width(self) -> int:
        return self.moe_intermediate_size

    def mlp_weights(self, layer: int) -> int:
        return super().mlp_weights(layer) + self.hidden_size * (3 * self.intermediate_size + 1)


class Qwen35Moe(Qwen35[Qwen35MoeConfig], MixtureDecoder[Qwen35MoeConfig]):
    architectures = ("Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration")
    config_type = Qwen35MoeConfig

    def load_mlp(self, weights: WeightLoader, index: int) -> Mlp:
        routed = self.load_mixture(weights, index, "mlp.gate.weight", EACH_EXPERT)
        name, width = "mlp.shared_expert", self.config.intermediate_size
        return self.add_shared_expert(weights, index, routed, name, width, gate=f"{name}_gate")
