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

__all__ = ["Activation", "ModelConfig", "Positive", "RopeConfig", "WindowedConfig"]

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
    has_head_norms: ClassVar[bool] = False

    model_config = ConfigDict(frozen=True, defer_build=True)

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt = Field(
        default_factory=lambda known: known["num_attention_heads"]
    )
    head_dim: PositiveInt = Field(
        default_factory=lambda known: known["hidden_size"] // known["num_attention_heads"]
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
        own = _language_model(fields)
        for name, (harmless, reason) in _UNSUPPORTED.items():
            for value in (fields.get(name), own.get(name)):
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
    def with_rope(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return fields | {"rope": gather_rope(fields, cls.default_rope_theta)}

    @field_validator("hidden_act", mode="before")
    @classmethod
    def _name_activation(cls, name: Any) -> Any:
        return _ACTIVATION_ALIASES.get(str(name), name)

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        if self.head_dim % 2 or not self.head_dim:
            raise ValueError(f"rotary embedding needs an even head_dim, not {self.head_dim}")
        if (divisors := self.rope.frequency_divisors) and len(divisors) != self.head_dim // 2:
            raise ValueError(f"frequency_divisors must have {self.head_dim // 2} numbers")
        return self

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
    def stacked_weights(self) -> int:
        """How many weights of a layer's experts are packed as one."""
        return 0

    def window(self, layer: int) -> int | None:
        """How many of the latest tokens a layer attends to, if not all."""
        return None

    def mlp_weights(self, layer: int) -> int:
        """How many weights one token meets in a layer's MLP."""
        return 3 * self.hidden_size * self.intermediate_size

    def prefill_operations(self, tokens: int) -> int:
        """The multiplications and additions in the weight products of a prompt."""
        qkv = self.hidden_size * (self.query_width + 2 * self.key_width)
        output = self.hidden_size * self.query_width
        rest = [output + self.mlp_weights(layer) for layer in range(self.num_hidden_layers)]
        # Past the last attention, only the last token is computed.
        each_token = self.num_hidden_layers * qkv + sum(rest[:-1])
        return 2 * (tokens * each_token + rest[-1] + self.hidden_size * self.vocab_size)


class WindowedConfig(ModelConfig):
    """For families in which some layers, or all, attend within a sliding window."""

    sliding_window: PositiveInt | None = None
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] | None = None

    @model_validator(mode="after")
    def _check_layer_types(self) -> Self:
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError(
                f"layer_types lists {len(self.layer_types)} layers, "
                f"but num_hidden_layers is {self.num_hidden_layers}"
            )
        return self

    def slides(self, layer: int) -> bool:
        """The family's pattern, for configs that do not list `layer_types`."""
        return True

    def is_local(self, layer: int) -> bool:
        listed = self.layer_types
        return self.slides(layer) if listed is None else listed[layer] == "sliding_attention"

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.is_local(layer) else None
