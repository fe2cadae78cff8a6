"""The fields of config.json that every family shares, checked."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    field_validator,
    model_validator,
)

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]

_ACTIVATION_ALIASES = {"swish": "silu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}


def _without_nulls(fields: Any) -> dict[str, Any]:
    if not isinstance(fields, dict):
        raise ValueError(f"expected an object, not {fields!r}")
    return {name: value for name, value in fields.items() if value is not None}


class RopeConfig(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    rope_type: Literal["default", "linear", "llama3", "yarn"]
    rope_theta: Annotated[Positive, Field(gt=1)]
    factor: Positive = 1.0
    original_max_position_embeddings: PositiveInt
    # llama3
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    # yarn
    attention_factor: Positive | None = None
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True
    # M-RoPE: how many pairs turn with time, with rows and with columns
    mrope_section: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt] = (16, 24, 24)
    mrope_interleaved: bool = False

    @model_validator(mode="after")
    def _check_scaling(self) -> Self:
        if self.rope_type != "default" and "factor" not in self.model_fields_set:
            raise ValueError(f"rope type {self.rope_type} needs a factor")
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("high_freq_factor must be above low_freq_factor")
        return self


def gather_rope(fields: dict[str, Any]) -> dict[str, Any]:
    """Older configs spread over several keys what newer ones keep in `rope_parameters`."""
    rope = _without_nulls(fields.get("rope_scaling") or fields.get("rope_parameters") or {})
    if "factor" in rope and not rope.keys() & {"rope_type", "type"}:
        raise ValueError("the rope scaling has a factor, but no rope_type")
    kind = rope.get("rope_type", rope.get("type", "default"))
    rope["rope_type"] = "default" if kind == "mrope" else kind
    rope.setdefault("original_max_position_embeddings", fields.get("max_position_embeddings"))
    for source in (_without_nulls(fields.get("rope_parameters") or {}), fields):
        if "rope_theta" in source:
            rope.setdefault("rope_theta", source["rope_theta"])
    return rope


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
        """Multimodal configs nest the language model's fields, and some repeat them outside."""
        nested = fields.get("text_config") or {}
        known = _without_nulls(fields) | _without_nulls(nested)
        if fields.get("tie_word_embeddings") is True:
            known["tie_word_embeddings"] = True
        # Null means "the default" everywhere else, but here it means "no window".
        if "sliding_window" in nested | fields:
            known.setdefault("sliding_window", None)
        return cls.with_rope(known)

    @classmethod
    def with_rope(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return fields | {"rope": gather_rope({"rope_theta": cls.default_rope_theta} | fields)}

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
