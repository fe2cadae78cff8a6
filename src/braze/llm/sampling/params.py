"""How a request picks its tokens, and when it stops."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral, Real
from typing import Any, Self

from braze.errors import ArgumentError, ArgumentTypeError
from braze.llm.sampling.structured import StructuredOutputsParams

# name: (type, test, the test in words). Every test fails for NaN.
_NUMBERS: dict[str, tuple[type, Callable[[Any], bool], str]] = {
    "n": (int, lambda x: x >= 1, "at least 1"),
    "max_tokens": (int, lambda x: x >= 1, "at least 1"),
    "min_tokens": (int, lambda x: x >= 0, "at least 0"),
    "temperature": (float, lambda x: 0 <= x <= sys.float_info.max, "finite and at least 0"),
    "top_p": (float, lambda x: 0 < x <= 1, "above 0 and at most 1"),
    "top_k": (int, lambda x: x >= -1, "at least 1, or 0 or -1 for no limit"),
    "min_p": (float, lambda x: 0 <= x <= 1, "from 0 to 1"),
    "repetition_penalty": (float, lambda x: 0 < x <= sys.float_info.max, "finite and above 0"),
    "presence_penalty": (float, lambda x: -2 <= x <= 2, "from -2 to 2"),
    "frequency_penalty": (float, lambda x: -2 <= x <= 2, "from -2 to 2"),
    "seed": (int, lambda x: -(2**63) <= x < 2**64, "within 64 bits"),
    "logprobs": (int, lambda x: x >= -1, "at least 0, or -1 for all"),
    "prompt_logprobs": (int, lambda x: x >= -1, "at least 0, or -1 for all"),
    "truncate_prompt_tokens": (int, lambda x: x >= 1 or x == -1, "at least 1, or -1 for what fits"),
}
# Where neither the caller nor the model's generation_config.json sets one of these.
_NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
MODEL_DEFAULTED = tuple(_NEUTRAL)
_REQUIRED = {"n", "min_tokens", "presence_penalty", "frequency_penalty"}


@dataclass(kw_only=True)
class SamplingParams:
    """The options of one request. Names and defaults are vLLM's; docs/python.md describes each.

    Every assignment is checked. A request takes a copy, so later changes do not reach it.
    """

    n: int = 1
    max_tokens: int | None = 16
    min_tokens: int = 0
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None
    structured_outputs: StructuredOutputsParams | None = None
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    truncate_prompt_tokens: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True  # No effect, as with vLLM's fast tokenizers.
    include_stop_str_in_output: bool = False

    def __new__(cls, **values: object) -> Self:
        for name in values:
            _check_name(name)
        return super().__new__(cls)

    def __setattr__(self, name: str, value: object) -> None:
        _check_name(name)
        super().__setattr__(name, _CHECKS[name](name, value))

    def __post_init__(self) -> None:
        """Fields are held against each other here, so that they can be assigned in any order."""
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ArgumentError(
                f"min_tokens must be at most max_tokens ({self.max_tokens}), not {self.min_tokens}"
            )
        if self.stop and not self.detokenize:
            raise ArgumentError("stop must be empty if detokenize is False; use stop_token_ids")

    def clone(self) -> Self:
        """A copy that shares no list or dict with this one."""
        return replace(self)

    def with_defaults(self, defaults: Mapping[str, float]) -> Self:
        """A copy with the model's value, or else a neutral one, wherever the caller set none."""
        values: dict[str, Any] = {**_NEUTRAL, **defaults}
        return replace(self, **{k: v for k, v in values.items() if getattr(self, k) is None})


def _check_name(name: str) -> None:
    if name not in _CHECKS:
        advice = "; use structured_outputs" if name == "guided_decoding" else ""
        raise ArgumentTypeError(f"SamplingParams does not support {name}{advice}")


def _typed(name: str, value: Any, kind: type) -> Any:
    accepted = {int: Integral, float: Real}.get(kind, kind)
    if type(value) is not kind and (isinstance(value, bool) or not isinstance(value, accepted)):
        raise ArgumentTypeError(f"{name} must be of type {kind.__name__}, not {value!r:.80}")
    return value


def _number(name: str, value: Any) -> Any:
    if value is None and name not in _REQUIRED:
        return None
    kind, allowed, wording = _NUMBERS[name]
    if not allowed(_typed(name, value, kind)):
        raise ArgumentError(f"{name} must be {wording}, not {value!r}")
    return None if (name, value) == ("seed", -1) else kind(value)  # Any seed, as in llama.cpp.


def _flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise ArgumentTypeError(f"{name} must be True or False, not {value!r}")
    return value


def _list(name: str, values: object, kind: type) -> list[Any]:
    if values is None:
        return []
    if not isinstance(values, Iterable):
        raise ArgumentTypeError(f"{name} must be a list, not {values!r}")
    return [kind(_typed(f"each of {name}", item, kind)) for item in values]


def _strings(name: str, value: object) -> list[str]:
    strings = _list(name, [value] if isinstance(value, str) else value, str)
    if "" in strings:
        raise ArgumentError(f"{name} must not hold an empty string")
    return strings


def _allowed_ids(name: str, value: object) -> list[int] | None:
    token_ids = None if value is None else _list(name, value, int)
    if token_ids == []:
        raise ArgumentError(f"{name} must hold a token, or be None")
    return token_ids


def _biases(name: str, value: object) -> dict[int, float] | None:
    """JSON spells the ids as strings. As in vLLM, a bias beyond 100 either way counts as 100."""
    if value is None:
        return None
    if not isinstance(value, Mapping):
        raise ArgumentTypeError(f"{name} must map token ids to numbers, not {value!r:.80}")
    biases = {}
    for key, bias in value.items():
        is_spelt = isinstance(key, str) and key.isdecimal() and len(key) < 20
        token = int(key if is_spelt else _typed(f"each key of {name}", key, int))
        if _typed(f"each value of {name}", bias, float) != bias:
            raise ArgumentError(f"{name} must not hold NaN")
        biases[token] = float(min(max(bias, -100), 100))
    return biases


def _structure(name: str, value: object) -> object:
    return None if value is None else _typed(name, value, StructuredOutputsParams)


# Each gives the value to keep.
_CHECKS: dict[str, Callable[[str, Any], object]] = {
    **dict.fromkeys(_NUMBERS, _number),
    **dict.fromkeys(("ignore_eos", "detokenize", "include_stop_str_in_output"), _flag),
    **dict.fromkeys(("skip_special_tokens", "spaces_between_special_tokens"), _flag),
    **dict.fromkeys(("stop", "bad_words"), _strings),
    "stop_token_ids": partial(_list, kind=int),
    "allowed_token_ids": _allowed_ids,
    "logit_bias": _biases,
    "structured_outputs": _structure,
}
