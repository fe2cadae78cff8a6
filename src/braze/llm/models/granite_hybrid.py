"""Granite 4: Mamba-2 or attention in each layer, and a shared MLP beside any experts."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

from pydantic import (
    AliasChoices,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    field_validator,
    model_validator,
)

from braze import ops
from braze.llm.layers.blocks import Mixer, Mlp
from braze.llm.layers.loader import WeightLoader
from braze.llm.layers.mixture import WithSharedExpert
from braze.llm.layers.projection import fused
from braze.llm.layers.recurrent import Convolution, Decay, Mamba2
from braze.llm.models.granite_moe import GraniteMoe, GraniteMoeConfig
from braze.llm.sources.config import LayeredConfig

_LayerType = Literal["mamba", "linear_attention", "attention", "full_attention"]


class GraniteHybridConfig(GraniteMoeConfig, LayeredConfig):
    num_experts: NonNegativeInt = Field(8, validation_alias="num_local_experts")
    num_experts_per_tok: NonNegativeInt = 2
    shared_intermediate_size: PositiveInt = 1024
    position_embedding_type: Literal["rope", "nope"] = "nope"
    normalization_function: Literal["rmsnorm"] = "rmsnorm"
    layer_types: tuple[_LayerType, ...] | None = Field(
        None, validation_alias=AliasChoices("layers_block_type", "layer_types")
    )
    mamba_n_heads: PositiveInt = 128
    mamba_n_groups: PositiveInt = 1
    mamba_d_state: PositiveInt = 256
    mamba_d_head: PositiveInt | Literal["auto"] = "auto"
    mamba_d_conv: PositiveInt = 4
    mamba_expand: PositiveInt = 2
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False
    time_step_limit: tuple[NonNegativeFloat, NonNegativeFloat] = (0.0, math.inf)

    @field_validator("time_step_limit", mode="before")
    @classmethod
    def _untag_infinity(cls, limits: Any) -> Any:
        """JSON has none, so transformers writes {"__float__": "Infinity"}."""
        if not isinstance(limits, list):
            return limits
        return [each.get("__float__") if isinstance(each, dict) else each for each in limits]

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.num_experts and not self.num_experts_per_tok:
            raise ValueError("num_experts_per_tok must be at least 1 where there are experts")
        size, rest = divmod(self.mamba_width, self.mamba_n_heads)
        if rest or self.mamba_d_head not in ("auto", size):
            raise ValueError("mamba_n_heads * mamba_d_head must be mamba_expand * hidden_size")
        if self.mamba_n_heads % self.mamba_n_groups:
            raise ValueError("mamba_n_heads must be a multiple of mamba_n_groups")
        least, most = self.time_step_limit
        if least > most or least == math.inf:
            raise ValueError("time_step_limit must run from a finite number upward")
        return self

    @property
    def mamba_width(self) -> int:
        return self.mamba_expand * self.hidden_size

    def has_rope(self, layer: int) -> bool:
        return self.position_embedding_type == "rope"

    def is_recurrent(self, layer: int) -> bool:
        return self.layer_types is None or self.layer_types[layer] in ("mamba", "linear_attention")

    def mixer_weights(self, layer: int) -> tuple[int, int]:
        if not self.is_recurrent(layer):
            return super().mixer_weights(layer)
        keys, values = self.mamba_n_groups * self.mamba_d_state, self.mamba_width
        inputs = 2 * (keys + values) + self.mamba_n_heads
        return self.hidden_size * inputs, self.hidden_size * values

    def mlp_weights(self, layer: int) -> int:
        routed = super().mlp_weights(layer) if self.num_experts else 0
        return routed + 3 * self.hidden_size * self.shared_intermediate_size


class GraniteHybrid(GraniteMoe):
    architectures = ("GraniteMoeHybridForCausalLM",)
    config_type = GraniteHybridConfig
    config: GraniteHybridConfig
    renamed: ClassVar[Mapping[str, str]] = {
        "mlp.gate_proj": "shared_mlp.input_linear",
        "mlp.up_proj": "shared_mlp.input_linear",
        "mlp.down_proj": "shared_mlp.output_linear",
    }

    def load_mixer(self, weights: WeightLoader, index: int) -> Mixer:
        config, layer = self.config, f"model.layers.{index}"
        if not config.is_recurrent(index):
            return self.load_attention(weights, index)
        name, hidden, bias = f"{layer}.mamba", config.hidden_size, config.mamba_proj_bias
        size, (dt_min, dt_max) = config.mamba_width // config.mamba_n_heads, config.time_step_limit
        heads, groups = weights.heads(config.mamba_n_heads, config.mamba_n_groups)
        keys, values = groups.times(config.mamba_d_state), heads.times(size)
        inputs = {f"{name}.in_proj": fused(values, values, keys, keys, heads)}
        conv = f"{name}.conv1d", fused(values, keys, keys), config.mamba_d_conv, config.hidden_act
        output = weights.output(f"{name}.out_proj", hidden, values, bias=bias)
        gain = weights.read(f"{name}.norm.weight", values).float()
        return Mamba2(
            norm=self.load_norm(weights, f"{layer}.input_layernorm"),
            input=weights.projection(inputs, hidden, bias=bias),
            conv=Convolution.load(weights, *conv, bias=config.mamba_conv_bias),
            output=replace(output, scale=config.residual_multiplier),
            buffers=self.buffers,
            heads=heads,
            groups=groups,
            key_size=config.mamba_d_state,
            value_size=size,
            decay=Decay.load(weights, name, heads),
            gated_norm=ops.RmsNorm(gain, config.rms_norm_eps),
            skip=weights.read(f"{name}.D", heads).float(),
            dt_min=dt_min,
            dt_max=None if dt_max == math.inf else dt_max,
            sum_over_ranks=weights.sum_over_ranks,
            squares=self.buffers.get("own squares", groups.whole).zero_(),
        )

    def load_mlp(self, weights: WeightLoader, index: int) -> Mlp:
        width = self.config.shared_intermediate_size
        shared = self.load_gated_mlp(weights, index, "post_attention_layernorm", width)
        if not self.config.num_experts:
            return shared
        return WithSharedExpert(super().load_mlp(weights, index), shared)
