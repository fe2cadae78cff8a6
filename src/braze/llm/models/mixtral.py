"""Mixtral: Mistral with a mixture of experts in each layer."""

from pydantic import PositiveInt

from braze.llm.layers.blocks import Mlp
from braze.llm.layers.loader import WeightLoader
from braze.llm.models.mixture import MixtureConfig, MixtureDecoder
from braze.llm.sources.config import Positive, WindowedConfig

_EXPERTS = tuple(f"block_sparse_moe.experts.{{}}.{name}.weight" for name in ("w1", "w3", "w2"))


class MixtralConfig(MixtureConfig, WindowedConfig):
    default_rope_theta = 1e6

    num_key_value_heads: PositiveInt = 8
    rms_norm_eps: Positive = 1e-5


class Mixtral(MixtureDecoder[MixtralConfig]):
    architectures = ("MixtralForCausalLM",)
    config_type = MixtralConfig

    def load_mlp(self, weights: WeightLoader, index: int) -> Mlp:
        return self.load_mixture(weights, index, "block_sparse_moe.gate.weight", _EXPERTS)
