"""gpt-oss: attention with sinks, in turns local and global, and experts with a clamped SwiGLU."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import PositiveInt

from braze import ops
from braze.llm.layers.attention import Attention
from braze.llm.layers.blocks import Mlp
from braze.llm.layers.loader import WeightLoader
from braze.llm.layers.mixture import Router
from braze.llm.models.decoder import Decoder
from braze.llm.models.mixture import MixtureConfig
from braze.llm.sources.config import Positive, WindowedConfig

_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


class GptOssConfig(MixtureConfig, WindowedConfig):
    default_rope_theta = 150_000.0

    num_key_value_heads: PositiveInt = 8
    head_dim: PositiveInt = 64
    sliding_window: PositiveInt | None = 128
    rms_norm_eps: Positive = 1e-5
    attention_bias: bool = True
    hidden_act: Literal["silu"] = "silu"  # The experts' activation is fixed but for these two.
    swiglu_alpha: Positive = 1.702
    swiglu_limit: Positive = 7.0

    @classmethod
    def with_rope(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return super().with_rope({"rope_parameters": _DEFAULT_ROPE} | fields)

    def slides(self, layer: int) -> bool:
        return layer % 2 == 0


class GptOss(Decoder[GptOssConfig]):
    architectures = ("GptOssForCausalLM",)
    config_type = GptOssConfig

    def load_attention(self, weights: WeightLoader, index: int) -> Attention:
        heads, _ = weights.heads(self.config.num_attention_heads, self.config.num_key_value_heads)
        sinks = weights.read(f"model.layers.{index}.self_attn.sinks", heads).float()
        return replace(super().load_attention(weights, index), sinks=sinks)

    def load_mlp(self, weights: WeightLoader, index: int) -> Mlp:
        config, layer = self.config, f"model.layers.{index}"
        matrix = weights.router(
            f"{layer}.mlp.router.weight", config.num_experts, config.hidden_size
        )
        bias = weights.read(f"{layer}.mlp.router.bias", config.num_experts).float()
        interleaved = f"{layer}.mlp.experts.gate_proj" not in weights.checkpoint  # GGUF parts them.
        stacks = ("gate_up", "down") if interleaved else ("gate", "up", "down")
        return weights.mixture(
            index,
            [f"{layer}.mlp.experts.{name}_proj" for name in stacks],
            config.expert_width,
            self.load_norm(weights, f"{layer}.post_attention_layernorm"),
            Router(matrix, config.num_experts_per_tok, bias=bias),
            ops.ClampedSwiglu(config.swiglu_alpha, config.swiglu_limit),
            interleaved=interleaved,
            bias=True,
        )
