"""Gemma 3's language model: norms on both sides of each block, and local and global layers."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import Field, PositiveInt

from braze import ops
from braze.llm.layers.attention import Attention
from braze.llm.layers.blocks import Mlp
from braze.llm.layers.loader import WeightLoader
from braze.llm.models.decoder import Decoder
from braze.llm.sources.config import Activation, LocalGlobalConfig, Positive
from braze.llm.sources.rope_config import gather_ropes_by_layer_type


class Gemma3Config(LocalGlobalConfig):
    """The larger checkpoints leave out whatever has its default value."""

    has_head_norms = True

    vocab_size: PositiveInt = 262_208
    hidden_size: PositiveInt = 2304
    intermediate_size: PositiveInt = 9216
    num_hidden_layers: PositiveInt = 26
    num_attention_heads: PositiveInt = 8
    num_key_value_heads: PositiveInt = 4
    head_dim: PositiveInt = 256
    hidden_act: Activation = Field("gelu_tanh", validation_alias="hidden_activation")
    tie_word_embeddings: bool = True
    query_pre_attn_scalar: Positive = 256
    sliding_window: PositiveInt | None = 4096
    sliding_window_pattern: PositiveInt = 6
    # No released Gemma 3 language model sets these.
    attn_logit_softcapping: None = None
    final_logit_softcapping: None = None
    use_bidirectional_attention: Literal[False] = False

    @classmethod
    def with_rope(cls, fields: dict[str, Any]) -> dict[str, Any]:
        fields = {"max_position_embeddings": 131_072, **fields}
        full, sliding = gather_ropes_by_layer_type(fields, default_thetas=(1e6, 1e4))
        return fields | {"rope": full, "local_rope": sliding}

    def slides(self, layer: int) -> bool:
        return (layer + 1) % self.sliding_window_pattern != 0

    @property
    def embedding_scale(self) -> float:
        return float(self.hidden_size**0.5)


class Gemma3(Decoder[Gemma3Config]):
    architectures = ("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration")
    config_type = Gemma3Config
    unused_weights = ("vision_tower.", "multi_modal_projector.")

    def load_norm(self, weights: WeightLoader, name: str, width: int = 0) -> ops.RmsNorm:
        norm = super().load_norm(weights, name, width)
        return ops.RmsNorm(norm.weight + 1, norm.eps)

    def load_attention(self, weights: WeightLoader, index: int) -> Attention:
        attention = super().load_attention(weights, index)
        after = self.load_norm(weights, f"model.layers.{index}.post_attention_layernorm")
        return replace(
            attention,
            output=replace(attention.output, norm=after),
            scale=self.config.query_pre_attn_scalar**-0.5,
        )

    def load_mlp(self, weights: WeightLoader, index: int) -> Mlp:
        mlp = self.load_gated_mlp(weights, index, "pre_feedforward_layernorm")
        after = self.load_norm(weights, f"model.layers.{index}.post_feedforward_layernorm")
        return replace(mlp, down=replace(mlp.down, norm=after))
