"""The rotary settings, from each place in config.json where transformers looks for them."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from braze.errors import warn_once

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
RopeType = Literal["default", "linear", "llama3", "yarn", "longrope", "proportional"]

# These describe the trained model, so they still hold when a `rope_scaling` is added to it.
_UNSCALED = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
_LAYER_TYPES = ("full_attention", "sliding_attention")


class RopeConfig(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    rope_type: RopeType
    rope_theta: Annotated[Positive, Field(gt=1)]
    factor: Positive = 1.0
    original_max_position_embeddings: PositiveInt
    partial_rotary_factor: Annotated[Positive, Field(le=1)] = 1.0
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
    # longrope: what to divide each pair's frequency by, within the original length and past it
    short_factor: tuple[Positive, ...] | None = None
    long_factor: tuple[Positive, ...] | None = None
    # GGUF stores llama3's scaling as what to divide each pair's frequency by.
    frequency_divisors: tuple[Positive, ...] | None = None
    # M-RoPE: how many pairs turn with time, with rows and with columns
    mrope_section: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt] = (16, 24, 24)
    mrope_interleaved: bool = False

    @model_validator(mode="after")
    def _check_scaling(self) -> Self:
        needs_factor = self.rope_type not in ("default", "proportional")
        if needs_factor and "factor" not in self.model_fields_set:
            raise ValueError(f"rope type {self.rope_type} needs a factor")
        if self.rope_type == "longrope" and not (self.short_factor and self.long_factor):
            raise ValueError("rope type longrope needs a short_factor and a long_factor")
        if self.rope_type == "longrope" and self.original_max_position_embeddings < 2:
            raise ValueError("rope type longrope needs original_max_position_embeddings above 1")
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("high_freq_factor must be above low_freq_factor")
        return self

    def rotary_dim(self, head_dim: int) -> int:
        """How many of a head's first values are paired. Proportional rope stills pairs instead."""
        share = 1 if self.rope_type == "proportional" else self.partial_rotary_factor
        return int(head_dim * share)


def section(fields: dict[str, Any], name: str) -> dict[str, Any]:
    """The object under `name`; an empty one if it is absent or null."""
    value = fields.get(name) or {}
    if not isinstance(value, dict):
        raise ValueError(f"{name} must be an object, not {value!r}")
    return value


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def rope_type(rope: dict[str, Any]) -> Any:
    kind = rope.get("rope_type") or rope.get("type") or "default"
    return "default" if kind == "mrope" else kind


def gather_rope(
    fields: dict[str, Any], default_theta: float, default_share: float = 1.0
) -> dict[str, Any]:
    """Older configs spread over several keys what newer ones keep in `rope_parameters`."""
    parameters = section(fields, "rope_parameters")
    given = section(fields, "rope_scaling") or parameters
    _check_keys(given)
    longest: Any = fields.get("max_position_embeddings")
    # From the weakest source to the strongest.
    rope: dict[str, Any] = {
        "rope_theta": default_theta,
        "partial_rotary_factor": default_share,
        "original_max_position_embeddings": longest,
    }
    rope |= _pick(parameters, *_UNSCALED)
    rope |= _pick(fields, "rope_theta", "partial_rotary_factor")
    rope |= without_nulls(given) | {"rope_type": rope_type(given)}
    rope |= _pick(fields, "original_max_position_embeddings")
    kind, original = rope["rope_type"], rope["original_max_position_embeddings"]
    # Two of YaRN's nulls have a meaning.
    implies_factor = kind == "longrope" or (kind == "yarn" and "factor" in given)
    if implies_factor and all(_is_count(n) for n in (longest, original)):
        rope.setdefault("factor", longest / original)
    if kind == "yarn" and given.get("truncate", True) is None:
        rope["truncate"] = False
    return rope


def gather_ropes_by_layer_type(
    fields: dict[str, Any], default_thetas: tuple[float, float]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """For the layers of full attention, and for the sliding ones. Only the former are scaled."""
    parameters, scaling = section(fields, "rope_parameters"), section(fields, "rope_scaling")
    # Settings that name no layer type are those of full attention.
    full = {name: value for name, value in parameters.items() if name not in _LAYER_TYPES}
    full |= section(parameters, "full_attention") | scaling
    if _pick(scaling, "rope_type", "type"):
        full["rope_type"] = rope_type(scaling)
    shared = _pick(fields, "max_position_embeddings", "partial_rotary_factor")
    far = {"rope_parameters": full, "rope_theta": fields.get("rope_theta")}
    near = {
        "rope_parameters": section(parameters, "sliding_attention"),
        "rope_theta": fields.get("rope_local_base_freq"),
    }
    far_theta, near_theta = default_thetas
    return gather_rope(shared | far, far_theta), gather_rope(shared | near, near_theta)


def _pick(fields: dict[str, Any], *names: str) -> dict[str, Any]:
    return without_nulls({name: fields.get(name) for name in names})


def _is_count(value: object) -> bool:
    return isinstance(value, int | float) and value > 0


def _check_keys(rope: dict[str, Any]) -> None:
    if nested := [name for name, value in rope.items() if isinstance(value, dict)]:
        raise ValueError(
            f"the rotary settings are given by layer type ({', '.join(nested)}), "
            "which this family does not take there"
        )
    if rope.get("factor") is not None and not _pick(rope, "rope_type", "type"):
        raise ValueError("the rope scaling has a factor, but no rope_type")
    unknown = without_nulls(rope).keys() - {"type", *RopeConfig.model_fields}
    if unknown and rope_type(rope) in get_args(RopeType):  # Any other type is refused.
        warn_once(
            "config.json has rotary settings that neither Braze nor transformers reads for this "
            f"family: {', '.join(sorted(unknown))}"
        )
