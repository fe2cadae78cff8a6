"""A PEFT adapter's adapter_config.json. What changes the arithmetic is honoured, or refused."""

import math
import re
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, FiniteFloat, PositiveInt, ValidationError

from braze.errors import ModelError
from braze.llm.sources.files import read_json

# These matter only in training, or show in the tensors, which are checked one by one.
_INERT = {
    *("auto_mapping", "base_model_name_or_path", "peft_version", "revision", "task_type"),
    *("inference_mode", "lora_dropout", "runtime_config", "megatron_core", "qalora_group_size"),
    *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"),
    *("bias", "ensure_weight_tying", "fan_in_fan_out", "layers_pattern", "merge_weights"),
}
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_LAYER_NUMBER = re.compile(r"\.(\d+)\.")


class AdapterConfig(BaseModel):
    """Modules go by their names in the model that the adapter was trained on."""

    peft_type: Literal["LORA"]
    r: PositiveInt = 8
    lora_alpha: FiniteFloat = 8
    use_rslora: bool = False
    rank_pattern: dict[re.Pattern[str], PositiveInt] | None = None
    alpha_pattern: dict[re.Pattern[str], FiniteFloat] | None = None
    target_modules: list[str] | re.Pattern[str] | None = None
    exclude_modules: list[str] | re.Pattern[str] | None = None
    layers_to_transform: list[int] | int | None = None
    init_lora_weights: Any = True

    def rank(self, module: str) -> int:
        return int(_look_up(self.rank_pattern, module, self.r))

    def scale(self, module: str) -> float:
        alpha, rank = _look_up(self.alpha_pattern, module, self.lora_alpha), self.rank(module)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def targets(self, module: str) -> bool:
        targets, layers = self.target_modules, self.layers_to_transform
        if self.exclude_modules and _selects(self.exclude_modules, module):
            return False
        if targets is None or targets == re.compile("all-linear"):
            return True
        if isinstance(targets, list) and module not in targets and layers not in (None, []):
            number = _LAYER_NUMBER.search(module)
            if not number or int(number[1]) not in (
                layers if isinstance(layers, list) else [layers]
            ):
                return False
        return _selects(targets, module)


def read_adapter_config(path: Path) -> AdapterConfig:
    fields = read_json(path)
    try:
        config = AdapterConfig.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        value = "missing" if first["type"] == "missing" else f"{first['input']!r:.80}"
        raise ModelError(f"{path}: {first['loc'][0]} is {value}: {first['msg']}") from None
    except (OverflowError, RecursionError) as error:
        raise ModelError(f"{path} holds a pattern that cannot be compiled: {error}") from None
    # Every variant of LoRA is off when its field is empty, so those to come are refused too.
    for name, value in fields.items():
        if value and name not in _INERT and name not in AdapterConfig.model_fields:
            raise ModelError(f"{path}: {name} is {value!r:.80}, but Braze runs only plain LoRA")
    if config.init_lora_weights not in _PLAIN_INITS:
        raise ModelError(
            f"{path}: init_lora_weights is {config.init_lora_weights!r:.80}, which changes the "
            "base weights or the arithmetic, but Braze runs only plain LoRA. PEFT converts some "
            "with save_pretrained(path_initial_model_for_weight_conversion=...)"
        )
    return config


def _look_up(patterns: Any, module: str, default: float) -> float:
    """The value of the first pattern that matches the name from its start, or from after a dot."""
    starts = [0, *(dot.end() for dot in re.finditer(r"\.", module))]
    for pattern, value in (patterns or {}).items():
        if any(pattern.fullmatch(module, start) for start in starts):
            return float(value)
    return default


def _selects(modules: list[str] | re.Pattern[str], module: str) -> bool:
    if isinstance(modules, list):
        return any(f".{module}".endswith(f".{ending}") for ending in modules)
    return modules.fullmatch(module) is not None
