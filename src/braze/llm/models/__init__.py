"""The families of models that Braze runs."""

import pkgutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from braze.errors import ModelError
from braze.llm.models.decoder import Decoder
from braze.llm.sources.config import ModelConfig
from braze.llm.sources.schemes.config import find_scheme
from braze.llm.sources.source import Source

Model = Decoder[Any]

# By config.json's model_type. Only the family in use is imported, which keeps the start quick.
FAMILIES = {
    "llama": "llama:Llama",
    "mistral": "mistral:Mistral",
    "qwen2": "qwen2:Qwen2",
    "qwen3": "qwen3:Qwen3",
    "gemma3_text": "gemma3:Gemma3",
    "gemma3": "gemma3:Gemma3",
    "gemma4_text": "gemma4:Gemma4",
    "gemma4": "gemma4:Gemma4",
    "gemma4_unified": "gemma4:Gemma4",
    "granitemoe": "granite_moe:GraniteMoe",
    "mixtral": "mixtral:Mixtral",
    "qwen3_moe": "qwen3_moe:Qwen3Moe",
    "gpt_oss": "gpt_oss:GptOss",
    "deepseek_v3": "deepseek_v3:DeepseekV3",
    "glm4_moe": "glm4_moe:Glm4Moe",
    "qwen2_vl": "qwen2_vl:Qwen2Vl",
    "qwen3_5_text": "qwen3_5:Qwen35",
    "qwen3_5": "qwen3_5:Qwen35",
    "qwen3_5_moe_text": "qwen3_5_moe:Qwen35Moe",
    "qwen3_5_moe": "qwen3_5_moe:Qwen35Moe",
    "lfm2": "lfm2:Lfm2",
    "granitemoehybrid": "granite_hybrid:GraniteHybrid",
    "smollm3": "smollm3:SmolLm3",
    "phi3": "phi3:Phi3",
    "granite": "granite:Granite",
    "olmo3": "olmo3:Olmo3",
    "ministral3": "ministral3:Ministral3",
    "mistral3": "ministral3:Ministral3",
}
_registered: dict[str, type[Model]] = {}


class NotNativeError(ModelError):
    """No family here computes what the config describes, but transformers may."""


def register_family(model_type: str, family: type[Model]) -> None:
    """Run the checkpoints of this `model_type` with a family from outside the package."""
    _registered[model_type] = family


def read_config(
    source: Source, family: type[Model] | None = None
) -> tuple[type[Model], ModelConfig]:
    """The family that runs the model, unless given, and its checked config."""
    path, fields = source.config_path, source.config_fields()
    family = family or _find_family(path, fields)
    if source.path.is_dir():
        find_scheme(path, fields)  # It refuses what cannot be run, before any weight is fetched.
    return family, check_config(family.config_type, path, fields)


def check_config(kind: type[ModelConfig], path: Path, fields: dict[str, Any]) -> ModelConfig:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        name = ".".join(map(str, first["loc"]))
        value = "" if isinstance(first["input"], dict) else f" is {first['input']!r}"
        reason = first["msg"].removeprefix("Value error, ")
        refusal = NotNativeError if all(map(_transformers_obeys, error.errors())) else ModelError
        raise refusal(f"{path}: {name}{value}{': ' if name else ''}{reason}") from None


def _transformers_obeys(error: Mapping[str, Any]) -> bool:
    """Whether a refused field takes effect there. It would silently ignore many others."""
    if error["type"] not in ("literal_error", "none_required"):
        return "per_layer_config" in error["msg"]
    is_activation = "gelu" in error["msg"]  # Some families have a fixed one, on both sides.
    return is_activation or error["loc"][-1] in (
        "rope_type",
        "final_logit_softcapping",
        "model_type",
    )


def _find_family(path: Path, fields: dict[str, Any]) -> type[Model]:
    model_type, architectures = fields.get("model_type"), fields.get("architectures")
    names = architectures if isinstance(architectures, list) else [architectures]
    family = _registered.get(str(model_type))
    if family is None and str(model_type) in FAMILIES:
        family = pkgutil.resolve_name(f"{__name__}.{FAMILIES[str(model_type)]}")
    if family and (not architectures or any(name in family.architectures for name in names)):
        return family
    known = "no native family" if family is None else f"only {' and '.join(family.architectures)}"
    raise NotNativeError(
        f"{path}: unknown architecture {architectures!r}: "
        f"Braze has {known} for model_type {model_type!r}"
    )
