"""Qwen3.5's language model: Gated DeltaNet in most layers, and gated attention in the others."""

from typing import ClassVar, Literal, Self, TypeVar

from pydantic import PositiveInt, model_validator

from braze import ops
from braze.errors import ArgumentError
from braze.llm.layers.blocks import Mixer
from braze.llm.layers.loader import WeightLoader
from braze.llm.layers.projection import Rows, Split, fused
from braze.llm.layers.recurrent import Convolution, Decay, GatedDeltaNet
from braze.llm.models.decoder import Decoder, MtpNames
from braze.llm.sources.config import LayeredConfig, ModelConfig


class Qwen35Config(LayeredConfig):
    default_partial_rotary_factor = 0.25
    has_head_norms = has_output_gate = True

    num_key_value_heads: PositiveInt = 4
    head_dim: PositiveInt = 256
    layer_types: tuple[Literal["linear_attention", "full_attention"], ...] | None = None
    full_attention_interval: PositiveInt = 4
    linear_conv_kernel_dim: PositiveInt = 4
    linear_key_head_dim: PositiveInt = 128
    linear_value_head_dim: PositiveInt = 128
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32
    # Released configs state these, and transformers knows no other value.
    attn_output_gate: Literal[True] = True
    output_gate_type: Literal["silu", "swish"] = "silu"

    @model_validator(mode="after")
    def _check_linear_heads(self) -> Self:
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_value_heads must be a multiple of linear_num_key_heads")
        return self

    def is_recurrent(self, layer: int) -> bool:
        if self.layer_types is None:
            return (layer + 1) % self.full_attention_interval != 0
        return self.layer_types[layer] == "linear_attention"

    def mixer_weights(self, layer: int) -> tuple[int, int]:
        if not self.is_recurrent(layer):
            return super().mixer_weights(layer)
        hidden, heads = self.hidden_size, self.linear_num_value_heads
        keys = self.linear_num_key_heads * self.linear_key_head_dim
        values = heads * self.linear_value_head_dim
        return hidden * 2 * (keys + values + heads), hidden * values


Config = TypeVar("Config", bound=Qwen35Config)


class Qwen35(Decoder[Config]):
    architectures = ("Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration")
    config_type: ClassVar[type[ModelConfig]] = Qwen35Config
    unused_weights = ("visual.", "mtp.")

    @classmethod
    def mtp_names(cls, config: Config) -> MtpNames:
        norms = "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden"
        return MtpNames("mtp.layers.0.", *norms, "mtp.fc", "mtp.norm")

    def load_mtp_mixer(self, weights: WeightLoader, index: int) -> Mixer:
        return self.load_attention(weights, index)

    def load_norm(self, weights: WeightLoader, name: str, width: int = 0) -> ops.RmsNorm:
        """Gains are stored as their difference from 1, but for that of the gated norm."""
        gain, eps = super().load_norm(weights, name, width)
        return ops.RmsNorm(1 + gain, eps)

    def load_mixer(self, weights: WeightLoader, index: int) -> Mixer:
        config, layer = self.config, f"model.layers.{index}"
        if not config.is_recurrent(index):
            return self.load_attention(weights, index)
        name, hidden = f"{layer}.linear_attn", config.hidden_size
        key_size, value_size = config.linear_key_head_dim, config.linear_value_head_dim
        heads, groups = weights.heads(config.linear_num_value_heads, config.linear_num_key_heads)
        keys, values = groups.times(key_size), heads.times(value_size)
        qkv, taps = fused(keys, keys, values), config.linear_conv_kernel_dim
        parts: dict[str, Rows] = {"qkv": qkv, "z": values, "b": heads, "a": heads}
        inputs = {f"{name}.in_proj_{part}": rows for part, rows in parts.items()}
        tiled = f"{name}.tiled_out_proj.weight" in weights.checkpoint  # as in GGUF
        if tiled:
            _check_tiles(heads, groups, value_size, weights.checkpoint.column_multiple)
        return GatedDeltaNet(
            norm=self.load_norm(weights, f"{layer}.input_layernorm"),
            input=weights.projection(inputs, hidden),
            conv=Convolution.load(weights, f"{name}.conv1d", qkv, taps, config.hidden_act),
            output=weights.output(f"{name}.{'tiled_' * tiled}out_proj", hidden, values),
            buffers=self.buffers,
            heads=heads,
            groups=groups,
            key_size=key_size,
            value_size=value_size,
            decay=Decay.load(weights, name, heads),
            gated_norm=weights.norm(f"{name}.norm", value_size, config.rms_norm_eps),
            tiled=tiled,
        )


def _check_tiles(heads: Split, groups: Split, size: int, block: int) -> None:
    """A tensor rank takes its keys' columns from each tile, and they must be whole blocks."""
    if heads.size == heads.whole:
        return
    shares_keys = heads.size * groups.whole != groups.size * heads.whole
    if shares_keys or any(n * size % block for n in (groups.own.start, groups.size, groups.whole)):
        raise ArgumentError(
            f"this file's {groups.whole} key heads, with values of {size} in blocks of {block}, "
            "cannot be shared out at this tensor_parallel_size; use another, or pipeline stages"
        )
