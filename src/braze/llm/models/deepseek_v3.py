"""DeepSeek-V3 and R1: latent attention, and a mixture with shared experts."""

import math
from typing import Any

from pydantic import NonNegativeInt, PositiveInt

from braze.llm.layers.blocks import Mixer
from braze.llm.layers.latent import LatentAttention
from braze.llm.layers.loader import WeightLoader
from braze.llm.layers.projection import Rows
from braze.llm.models.deepseek_moe import DeepseekMoeConfig, DeepseekMoeDecoder

_LATENT_NORM_EPS = 1e-6  # whatever rms_norm_eps says


class DeepseekV3Config(DeepseekMoeConfig):
    q_lora_rank: NonNegativeInt = 1536  # 0 if queries are not compressed
    kv_lora_rank: PositiveInt = 512
    qk_nope_head_dim: PositiveInt = 128
    qk_rope_head_dim: PositiveInt = 64
    v_head_dim: PositiveInt = 128
    rope_interleave: bool = True

    @classmethod
    def rewrite(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Only the rotary part of a key has heads in the usual sense, and it has one."""
        rotary = fields.get("qk_rope_head_dim") or cls.model_fields["qk_rope_head_dim"].default
        return super().rewrite(fields) | {"head_dim": rotary, "num_key_value_heads": 1}

    @property
    def rope_interleaved(self) -> bool:
        return self.rope_interleave

    @property
    def query_size(self) -> int:
        return self.qk_nope_head_dim + self.qk_rope_head_dim

    @property
    def attention_scale(self) -> float:
        """YaRN's `mscale_all_dim` also sharpens the scores' unrotated part."""
        factor = 1.0 if self.rope.rope_type == "default" else max(self.rope.factor, 1.0)
        return (1 + 0.1 * self.rope.mscale_all_dim * math.log(factor)) ** 2 / math.sqrt(
            self.query_size
        )

    def mixer_weights(self, layer: int) -> tuple[int, int]:
        hidden, heads, rank = self.hidden_size, self.num_attention_heads, self.kv_lora_rank
        compress = hidden * (self.q_lora_rank + rank + self.qk_rope_head_dim)
        query = (self.q_lora_rank or hidden) * heads * self.query_size
        maps = heads * rank * (self.qk_nope_head_dim + self.v_head_dim)
        return compress + query + maps, heads * self.v_head_dim * hidden


class DeepseekV3(DeepseekMoeDecoder[DeepseekV3Config]):
    architectures = ("DeepseekV3ForCausalLM",)
    config_type = DeepseekV3Config

    def load_mixer(self, weights: WeightLoader, index: int) -> Mixer:
        config, name = self.config, f"model.layers.{index}.self_attn"
        hidden, bias = config.hidden_size, config.attention_bias
        query_rank, rank, value_dim = config.q_lora_rank, config.kv_lora_rank, config.v_head_dim
        heads, _ = weights.heads(config.num_attention_heads, 1)
        compressed: dict[str, Rows] = {f"{name}.q_a_proj": query_rank} if query_rank else {}
        compressed[f"{name}.kv_a_proj_with_mqa"] = rank + config.qk_rope_head_dim
        query = {f"{name}.{'q_b' if query_rank else 'q'}_proj": heads.times(config.query_size)}
        absorb, expand = weights.latent_maps(
            f"{name}.kv_b_proj", heads, config.qk_nope_head_dim, value_dim, rank
        )
        query_norm = None
        if query_rank:
            query_norm = weights.norm(f"{name}.q_a_layernorm", query_rank, _LATENT_NORM_EPS)
        return LatentAttention(
            norm=self.load_norm(weights, f"model.layers.{index}.input_layernorm"),
            compress=weights.projection(compressed, hidden, bias=bias),
            query_norm=query_norm,
            query=weights.projection(query, query_rank or hidden),
            latent_norm=weights.norm(f"{name}.kv_a_layernorm", rank, _LATENT_NORM_EPS),
            absorb=absorb,
            expand=expand,
            output=weights.output(f"{name}.o_proj", hidden, heads.times(value_dim), bias=bias),
            rope=self.ropes[0],
            heads=heads.size,
            rope_dim=config.qk_rope_head_dim,
            value_dim=value_dim,
            scale=config.attention_scale,
            buffers=self.buffers,
        )
