"""The fields of config.json that every family shares, checked."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, field_validator, model_validator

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
    rope_theta: Annotated[Positive, Field(gt=1)] = 10_000.0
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

    @model_validator(mode="after")
    def _check_scaling(self) -> Self:
        if self.rope_type != "default" and "factor" not in self.model_fields_set:
            raise ValueError(f"rope type {self.rope_type} needs a factor")
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("high_freq_factor must be above low_freq_factor")
        return self


class ModelConfig(BaseModel):
    """Names and defaults are those of transformers."""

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
    def _gather_rope(cls, fields: Any) -> dict[str, Any]:
        """Older configs spread over several keys what newer ones keep in `rope_parameters`."""
        known = _without_nulls(fields)
        rope = _without_nulls(known.get("rope_scaling") or known.get("rope_parameters") or {})
        rope.setdefault("rope_type", rope.get("type", "default"))
        rope.setdefault("original_max_position_embeddings", known.get("max_position_embeddings"))
        for source in (known, _without_nulls(known.get("rope_parameters") or {})):
            if "rope_theta" in source:
                rope.setdefault("rope_theta", source["rope_theta"])
        return {**known, "rope": rope}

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

    def prefill_operations(self, tokens: int) -> int:
        """The multiplications and additions in the weight products of a prompt."""
        qkv = self.hidden_size * (self.query_width + 2 * self.key_width)
        rest = self.hidden_size * (self.query_width + 3 * self.intermediate_size)
        # Past the last attention, only the last token is computed.
        each_token = self.num_hidden_layers * (qkv + rest) - rest
        return 2 * (tokens * each_token + rest + self.hidden_size * self.vocab_size)
