"""`speculative_config`, checked. The names are vLLM's."""

import os
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Self

from braze.errors import ArgumentError, ArgumentTypeError
from braze.llm.limits import MAX_STEP_SEQUENCES

Method = Literal["none", "ngram", "draft_model", "mtp"]

_METHODS: dict[str, Method] = {
    "none": "none",
    "ngram": "ngram",
    "draft_model": "draft_model",
    **dict.fromkeys(
        ("mtp", "deepseek_mtp", "glm4_moe_mtp", "qwen3_5_mtp", "qwen3_next_mtp"), "mtp"
    ),
}
_TEXTS = "method", "model", "revision", "quantization"
# These tune by hand what Braze measures.
_WITHOUT_EFFECT = (
    "prompt_lookup_min",
    "prompt_lookup_max",
    "disable_by_batch_size",
    "disable_padded_drafter_batch",
    "draft_tensor_parallel_size",
    "enforce_eager",
)


class SpeculativeConfig(NamedTuple):
    method: Method | None = None  # None is the default: n-grams, wherever they change no bit.
    num_speculative_tokens: int = 15  # the most in one draft
    model: str | os.PathLike[str] | None = None  # This and the rest are of the draft model.
    revision: str | None = None
    quantization: str | None = None

    @classmethod
    def of(cls, given: object) -> Self:
        if not isinstance(given, Mapping | None):
            raise ArgumentTypeError(f"speculative_config must be a dict, not {given!r:.80}")
        fields: dict[str, Any] = {
            name: value
            for name, value in (given or {}).items()
            if value is not None and name not in _WITHOUT_EFFECT
        }
        for name, value in fields.items():
            _check_field(name, value)
        if fields.get("model") in ("ngram", "[ngram]"):  # vLLM's older spelling
            del fields["model"]
            fields.setdefault("method", "ngram")
        method = fields.get("method", "draft_model" if "model" in fields else None)
        if method is not None:
            fields["method"] = _METHODS.get(method)
            if not fields["method"]:
                choices = ", ".join(dict.fromkeys(_METHODS.values()))
                raise ArgumentError(
                    f"speculative_config's method is {method!r:.80}; choose from {choices}"
                )
        if method == "draft_model" and "model" not in fields:
            raise ArgumentError("speculative_config's method is draft_model, but it has no model")
        if method != "draft_model" and (misplaced := fields.keys() & _TEXTS[1:]):
            raise ArgumentError(f"speculative_config's {min(misplaced)} is only for a draft model")
        return cls(**fields)


def _check_field(name: str, value: object) -> None:
    if name in _TEXTS:
        if not isinstance(value, str | os.PathLike if name == "model" else str):
            raise ArgumentTypeError(f"speculative_config's {name} must be text, not {value!r:.80}")
    elif name != "num_speculative_tokens":
        known = ", ".join(SpeculativeConfig._fields)
        raise ArgumentError(f"speculative_config does not support {name!r:.80}; it takes {known}")
    elif isinstance(value, bool) or not isinstance(value, int):
        raise ArgumentTypeError(f"{name} must be an integer, not {value!r:.80}")
    elif not 0 < value < MAX_STEP_SEQUENCES:
        raise ArgumentError(f"{name} must be from 1 to {MAX_STEP_SEQUENCES - 1}, not {value}")
