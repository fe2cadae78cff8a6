"""LFM2: a gated short convolution in most layers, and attention in the others."""

from collections.abc import Mapping
from typing import ClassVar, Literal

from pydantic import AliasChoices, Field, PositiveInt

from braze.llm.layers.blocks import Mixer, Mlp
from braze.llm.layers.loader import WeightLoader
from braze.llm.layers.projection import fused
from braze.llm.layers.recurrent import Convolution, ShortConv
from braze.llm.models.decoder import Decoder
from braze.llm.sources.config import LayeredConfig, Positive
from braze.runtime.arithmetic import round_up


class Lfm2Config(LayeredConfig):
    default_rope_theta = 1_000_000.0
    has_head_norms = True

    intermediate_size: PositiveInt = Field(
        validation_alias=AliasChoices("block_ff_dim", "intermediate_size")
    )
    num_key_value_heads: PositiveInt = 8
    rms_norm_eps: Positive = Field(1e-5, validation_alias="norm_eps")
    tie_word_embeddings: bool = Field(
        True, validation_alias=AliasChoices("tie_embedding", "tie_word_embeddings")
    )
    layer_types: tuple[Literal["conv", "full_attention"], ...] | None = None
    full_attn_idxs: tuple[int, ...] | None = None
    conv_taps: PositiveInt = Field(3, validation_alias="conv_L_cache")
    conv_bias: bool = False
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: Positive = 1.0
    block_multiple_of: PositiveInt = 256
    # transformers knows no other value of these.
    hidden_act: Literal["silu"] = "silu"
    block_use_swiglu: Literal[True] = True
    use_pos_enc: Literal[True] = True

    @property
    def mlp_width(self) -> int:
        if not self.block_auto_adjust_ff_dim:
            return self.intermediate_size
        width = int(self.block_ffn_dim_multiplier * (2 * self.intermediate_size // 3))
        return round_up(width, self.block_multiple_of)

    def is_recurrent(self, layer: int) -> bool:
        if self.layer_types is None:
            return self.full_attn_idxs is not None and layer not in self.full_attn_idxs
        return self.layer_types[layer] == "conv"

    def mixer_weights(self, layer: int) -> tuple[int, int]:
        square = self.hidden_size**2
        return (3 * square, square) if self.is_recurrent(layer) else super().mixer_weights(layer)

    def mlp_weights(self, layer: int) -> int:
        return 3 * self.hidden_size * self.mlp_width


class Lfm2(Decoder[Lfm2Config]):
    architectures = ("Lfm2ForCausalLM",)
    config_type = Lfm2Config
    renamed: ClassVar[Mapping[str, str]] = {
        "model.norm": "model.embedding_norm",
        "input_layernorm": "operator_norm",
        "post_attention_layernorm": "ffn_norm",
        "self_attn.q_norm": "self_attn.q_layernorm",
        "self_attn.k_norm": "self_attn.k_layernorm",
        "self_attn.o_proj": "self_attn.out_proj",
        "mlp.gate_proj": "feed_forward.w1",
        "mlp.up_proj": "feed_forward.w3",
        "mlp.down_proj": "feed_forward.w2",
    }

    def load_mixer(self, weights: WeightLoader, index: int) -> Mixer:
        config, layer = self.config, f"model.layers.{index}"
        if not config.is_recurrent(index):
            return self.load_attention(weights, index)
        name, hidden, bias = f"{layer}.conv", config.hidden_size, config.conv_bias
        channels = weights.columns(hidden)
        inputs = {f"{name}.in_proj": fused(channels, channels, channels)}
        return ShortConv(
            norm=self.load_norm(weights, f"{layer}.operator_norm"),
            input=weights.projection(inputs, hidden, bias=bias),
            conv=Convolution.load(weights, f"{name}.conv", channels, config.conv_taps, bias=bias),
            output=weights.output(f"{name}.out_proj", hidden, channels, bias=bias),
            buffers=self.buffers,
        )

    def load_mlp(self, weights: WeightLoader, index: int) -> Mlp:
        width = self.config.mlp_width
        return self.load_gated_mlp(weights, index, "post_attention_layernorm", width)
