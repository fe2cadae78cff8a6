"""The fields of config.json that every family shares, checked."""

from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, field_validator, model_validator

from braze.llm.sources.rope_config import (
    Positive,
    RopeConfig,
    gather_rope,
    rope_type,
    section,
    without_nulls,
)

__all__ = [
    "Activation",
    "LayeredConfig",
    "LocalGlobalConfig",
    "ModelConfig",
    "Positive",
    "RopeConfig",
    "WindowedConfig",
]

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]

_ACTIVATION_ALIASES = {"swish": "silu", "gelu_python": "gelu"} | dict.fromkeys(
    ("gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh", "gelu_python_tanh"), "gelu_tanh"
)
# What transformers obeys in any family and Braze cannot: the harmless values, and the reason.
_UNSUPPORTED: dict[str, tuple[tuple[object, ...], str]] = {
    "is_causal": ((True,), "Braze's attention is causal"),
    "per_layer_config": (({},), "Braze does not override settings layer by layer"),
    "transformers_weights": (
        ("model.safetensors", "model.safetensors.index.json"),
        "Braze reads model.safetensors or its index",
    ),
}


def _language_model(fields: dict[str, Any]) -> dict[str, Any]:
    """A multimodal config nests these fields. As in transformers, copies outside do not count."""
    nested = section(fields, "text_config")
    if not nested:
        return fields
    outer, inner = (
        section(each, "rope_scaling") or section(each, "rope_parameters")
        for each in (fields, nested)
    )
    options = (outer.keys() & inner.keys()) - {"rope_type", "type"}
    same_options = all(outer[name] == inner[name] for name in options)
    if rope_type(outer) not in ("default", rope_type(inner)) or not same_options:
        raise ValueError(f"the rope scaling {outer} must be in text_config, not beside it")
    kept = {name: fields.get(name) for name in ("vision_config", "image_token_id")}
    ties = [each.get("tie_word_embeddings") for each in (fields, nested)]
    tied = None if ties == [None, None] else any(ties)
    return nested | kept | {"tie_word_embeddings": tied}


class ModelConfig(BaseModel):
    """Names and defaults are those of transformers."""

    default_rope_theta: ClassVar[float] = 10_000.0
    default_partial_rotary_factor: ClassVar[float | None] = None  # None if the family takes none
    has_head_norms: ClassVar[bool] = False
    has_output_gate: ClassVar[bool] = False

    model_config = ConfigDict(frozen=True, defer_build=True)

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    # Pydantic may ask for these defaults although a field above has failed, which it then reports.
    num_key_value_heads: PositiveInt = Field(
        default_factory=lambda x: x.get("num_attention_heads", 1)
    )
    head_dim: PositiveInt = Field(
        default_factory=lambda x: x.get("hidden_size", 1) // x.get("num_attention_heads", 1)
    )
    max_position_embeddings: PositiveInt
    hidden_act: Activation = "silu"
    rms_norm_eps: Positive = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    rope: RopeConfig

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, fields: dict[str, Any]) -> dict[str, Any]:
        own = cls.rewrite(_language_model(fields))
        outer = fields if section(fields, "text_config") else {}
        for name, (harmless, reason) in _UNSUPPORTED.items():
            for value in (outer.get(name), None if name in cls.model_fields else own.get(name)):
                if value is not None and value not in harmless:
                    raise ValueError(f"{name} is {value!r:.80}: {reason}")
        known = without_nulls(own)
        # Null means "the default", but for these two.
        if "sliding_window" in own:
            known.setdefault("sliding_window", None)
        if "num_key_value_heads" in own and "num_attention_heads" in known:
            known.setdefault("num_key_value_heads", known["num_attention_heads"])
        return cls.with_rope(known)

    @classmethod
    def rewrite(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """The language model's fields as this class names them, before any is checked."""
        return fields

    @classmethod
    def with_rope(cls, fields: dict[str, Any]) -> dict[str, Any]:
        share = cls.default_partial_rotary_factor or 1.0
        return fields | {"rope": gather_rope(fields, cls.default_rope_theta, share)}

    @field_validator("hidden_act", mode="before")
    @classmethod
    def _name_activation(cls, name: Any) -> Any:
        return _ACTIVATION_ALIASES.get(str(name), name)

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        for rope, rotary_dim in self.ropes:
            share = rope.partial_rotary_factor
            is_partial = share != 1 and rope.rope_type != "proportional"
            if is_partial and self.default_partial_rotary_factor is None:
                raise ValueError(
                    f"partial_rotary_factor is {share}: this family rotates the whole of each head"
                )
            if rotary_dim % 2 or not rotary_dim:
                width = "head_dim * partial_rotary_factor" if is_partial else "head_dim"
                raise ValueError(f"rotary embedding needs an even {width}, not {rotary_dim}")
            for name in ("frequency_divisors", "short_factor", "long_factor"):
                if (divisors := getattr(rope, name)) and len(divisors) != rotary_dim // 2:
                    raise ValueError(f"{name} must have {rotary_dim // 2} numbers")
        return self

    @property
    def rotary_dim(self) -> int:
        return self.rope.rotary_dim(self.head_dim)

    @property
    def ropes(self) -> list[tuple[RopeConfig, int]]:
        """Each rotary embedding of the model, and how many values of a head it turns."""
        return [(self.rope, self.rotary_dim)]

    @property
    def rope_interleaved(self) -> bool:
        """Whether neighbouring values are paired, and not the halves of a head."""
        return False

    @property
    def last_cached_layer(self) -> int:
        """Past this layer's mixer, only the tokens whose logits are wanted are computed."""
        return self.num_hidden_layers - 1

    @property
    def query_width(self) -> int:
        return self.num_attention_heads * self.head_dim

    @property
    def key_width(self) -> int:
        return self.num_key_value_heads * self.head_dim

    @property
    def qkv_bias(self) -> bool:
        return self.attention_bias

    @property
    def output_bias(self) -> bool:
        return self.attention_bias

    @property
    def embedding_scale(self) -> float:
        return 1.0

    @property
    def routed_experts(self) -> tuple[int, int]:
        """How many a mixture has, and the width of each. Zeros for a dense model."""
        return 0, 0

    @property
    def stacked_weights(self) -> int:
        """How many weights of a layer's experts are packed as one."""
        count, width = self.routed_experts
        return 3 * count * self.hidden_size * width

    def window(self, layer: int) -> int | None:
        """How many of the latest tokens a layer attends to, if not all."""
        return None

    def has_rope(self, layer: int) -> bool:
        return True

    def rope_index(self, layer: int) -> int:
        """Which of `ropes` a layer uses."""
        return 0

    def mixer_weights(self, layer: int) -> tuple[int, int]:
        """How many weights one token meets in a layer's mixer: before its output, and in that."""
        inputs = (1 + self.has_output_gate) * self.query_width + 2 * self.key_width
        return self.hidden_size * inputs, self.hidden_size * self.query_width

    def mlp_weights(self, layer: int) -> int:
        """How many weights one token meets in a layer's MLP."""
        return 3 * self.hidden_size * self.intermediate_size

    def prefill_operations(self, tokens: int) -> int:
        """The multiplications and additions in the weight products of a prompt."""
        count, last = self.num_hidden_layers, self.last_cached_layer
        layers = [sum(self.mixer_weights(each)) + self.mlp_weights(each) for each in range(count)]
        each_token = sum(layers[:last]) + self.mixer_weights(last)[0]
        return 2 * ((tokens - 1) * each_token + sum(layers) + self.hidden_size * self.vocab_size)


class LayeredConfig(ModelConfig):
    """For families whose layers are of several kinds. A subclass narrows the names of those."""

    layer_types: tuple[str, ...] | None = None

    @model_validator(mode="after")
    def _check_layer_types(self) -> Self:
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError(
                f"layer_types lists {len(self.layer_types)} layers, "
                f"but num_hidden_layers is {self.num_hidden_layers}"
            )
        return self


class WindowedConfig(LayeredConfig):
    """For families in which some layers, or all, attend within a sliding window."""

    sliding_window: PositiveInt | None = None
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] | None = None

    def slides(self, layer: int) -> bool:
        """The family's pattern, for configs that do not list `layer_types`."""
        return True

    def is_local(self, layer: int) -> bool:
        listed = self.layer_types
        return self.slides(layer) if listed is None else listed[layer] == "sliding_attention"

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.is_local(layer) else None


class LocalGlobalConfig(WindowedConfig):
    """For families whose sliding layers have a rotary embedding of their own."""

    local_rope: RopeConfig

    @property
    def ropes(self) -> list[tuple[RopeConfig, int]]:
        return [*super().ropes, (self.local_rope, self.local_rope.rotary_dim(self.head_dim))]

    def rope_index(self, layer: int) -> int:
        return int(self.is_local(layer))
