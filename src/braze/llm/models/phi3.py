"""Phi-3, Phi-3.5 and Phi-4: fused projections, LongRoPE, and heads that may turn only in part."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from braze.llm.models.decoder import Decoder
from braze.llm.sources.config import Positive, WindowedConfig
from braze.llm.sources.rope_config import rope_type, section


class Phi3Config(WindowedConfig):
    default_partial_rotary_factor = 1.0

    rms_norm_eps: Positive = 1e-5
    lm_head_bias: Literal[False] = False

    @classmethod
    def with_rope(cls, fields: dict[str, Any]) -> dict[str, Any]:
        fields = {"original_max_position_embeddings": 4096, **fields}
        for name in ("rope_scaling", "rope_parameters"):
            if rope_type(section(fields, name)) in ("su", "yarn"):  # Early names of LongRoPE.
                fields[name] = fields[name] | {"rope_type": "longrope"}
        return super().with_rope(fields)


class Phi3(Decoder[Phi3Config]):
    architectures = ("Phi3ForCausalLM",)
    config_type = Phi3Config
    renamed: ClassVar[Mapping[str, str]] = {
        **{f"self_attn.{part}_proj": "self_attn.qkv_proj" for part in "qkv"},
        **{f"mlp.{part}_proj": "mlp.gate_up_proj" for part in ("gate", "up")},
    }
