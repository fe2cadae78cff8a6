"""The config of Gemma 4's language model."""

from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from braze.llm.sources.config import Activation, LocalGlobalConfig, Positive, RopeConfig
from braze.llm.sources.rope_config import gather_ropes_by_layer_type, section

_Sizes = dict[Literal["head_dim", "num_key_value_heads"], PositiveInt]
_DEFAULT_ROPES = {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}}


class Gemma4Config(LocalGlobalConfig):
    vocab_size: PositiveInt = 262_144
    hidden_size: PositiveInt = 2304
    intermediate_size: PositiveInt = 9216
    num_hidden_layers: PositiveInt = 30
    num_attention_heads: PositiveInt = 8
    num_key_value_heads: PositiveInt = 4
    head_dim: PositiveInt = 256
    global_head_dim: PositiveInt = 512
    num_global_key_value_heads: PositiveInt | None = None
    # How transformers saves those two. If it is present, they do not count.
    per_layer_config: dict[int, _Sizes] | None = None
    attention_k_eq_v: bool = False
    num_kv_shared_layers: NonNegativeInt = 0
    use_double_wide_mlp: bool = False
    hidden_act: Activation = Field("gelu_tanh", validation_alias="hidden_activation")
    tie_word_embeddings: bool = True
    sliding_window: PositiveInt = 512
    final_logit_softcapping: Positive | None = None
    use_bidirectional_attention: Literal["vision"] | None = None
    vocab_size_per_layer_input: NonNegativeInt = 262_144
    hidden_size_per_layer_input: NonNegativeInt = 256
    enable_moe_block: bool = False
    num_experts: NonNegativeInt = 0
    top_k_experts: NonNegativeInt = 0
    moe_intermediate_size: NonNegativeInt = 0

    @classmethod
    def rewrite(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if "per_layer_config" in fields:
            fields = fields | {"per_layer_config": section(fields, "per_layer_config")}
        if fields.get("model_type") == "gemma4_unified_text":  # Dense, with no per-layer inputs.
            defaults = {"max_position_embeddings": 262_144, "sliding_window": 1024}
            return defaults | fields | {"hidden_size_per_layer_input": 0, "enable_moe_block": False}
        return fields

    @classmethod
    def with_rope(cls, fields: dict[str, Any]) -> dict[str, Any]:
        fields = {"max_position_embeddings": 131_072, "rope_parameters": _DEFAULT_ROPES, **fields}
        full, sliding = gather_ropes_by_layer_type(fields, default_thetas=(1e6, 1e4))
        return fields | {"rope": full, "local_rope": sliding}

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        layers = range(self.num_hidden_layers)
        kinds = {(self.is_local(each), self.heads(each)) for each in layers}
        if len(kinds) > len({is_local for is_local, _ in kinds}) or any(
            is_local and heads != (self.num_key_value_heads, self.head_dim)
            for is_local, heads in kinds
        ):
            raise ValueError("per_layer_config may only set sizes for all layers of full attention")
        if self.num_attention_heads % self.heads(layers[-1])[0]:
            raise ValueError("num_attention_heads must be a multiple of the global key heads")
        if set(map(self.is_local, layers)) != set(map(self.is_local, self.cached_layers)):
            raise ValueError("num_kv_shared_layers leaves a type of layer with no keys to share")
        if self.hidden_size_per_layer_input and self.vocab_size_per_layer_input < self.vocab_size:
            raise ValueError("vocab_size_per_layer_input must be at least vocab_size")
        has_experts = self.moe_intermediate_size and 0 < self.top_k_experts <= self.num_experts
        if self.enable_moe_block and not has_experts:
            raise ValueError(
                "enable_moe_block needs a moe_intermediate_size, and a top_k_experts of at most "
                "num_experts"
            )
        return self

    @property
    def ropes(self) -> list[tuple[RopeConfig, int]]:
        return [(self.rope, self.heads(self.num_hidden_layers - 1)[1]), super().ropes[1]]

    @property
    def embedding_scale(self) -> float:
        return float(self.hidden_size**0.5)

    @property
    def cached_layers(self) -> range:
        """The later layers share the keys and values of the last of these that is of their type."""
        return range(self.num_hidden_layers - self.num_kv_shared_layers)

    @property
    def last_cached_layer(self) -> int:
        return self.cached_layers[-1]

    @property
    def routed_experts(self) -> tuple[int, int]:
        return (self.num_experts, self.moe_intermediate_size) if self.enable_moe_block else (0, 0)

    def slides(self, layer: int) -> bool:
        return (layer + 1) % 6 != 0

    def is_local(self, layer: int) -> bool:
        """The last layer is global, whatever `layer_types` says."""
        return layer < self.num_hidden_layers - 1 and super().is_local(layer)

    def heads(self, layer: int) -> tuple[int, int]:
        """A layer's number of key heads, and the size of a head."""
        count, size = self.num_key_value_heads, self.head_dim
        if self.per_layer_config is not None:
            own = self.per_layer_config.get(layer, {})
            return own.get("num_key_value_heads", count), own.get("head_dim", size)
        if self.is_local(layer):
            return count, size
        global_count = self.num_global_key_value_heads if self.attention_k_eq_v else None
        return global_count or count, self.global_head_dim

    def projected(self, layer: int) -> str:
        """Which of q, k and v a layer has weights for."""
        if layer not in self.cached_layers:
            return "q"
        return "qk" if self.attention_k_eq_v and not self.is_local(layer) else "qkv"

    def kv_source(self, layer: int) -> int:
        """The layer whose cache this one attends over."""
        earlier = reversed(self.cached_layers[: layer + 1])
        return next(each for each in earlier if self.is_local(each) == self.is_local(layer))

    def mlp_width(self, layer: int) -> int:
        is_double = self.use_double_wide_mlp and layer not in self.cached_layers
        return self.intermediate_size * (1 + is_double)

    def mixer_weights(self, layer: int) -> tuple[int, int]:
        key_heads, size = self.heads(layer)
        keys = (len(self.projected(layer)) - 1) * key_heads
        head = self.hidden_size * size
        return (self.num_attention_heads + keys) * head, self.num_attention_heads * head

    def mlp_weights(self, layer: int) -> int:
        columns = 3 * self.mlp_width(layer) + 3 * self.hidden_size_per_layer_input
        return self.hidden_size * (columns + 3 * self.top_k_experts * self.routed_experts[1])
