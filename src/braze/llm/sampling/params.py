"""How a request picks its tokens, and when it stops."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, Self

from braze.errors import ArgumentError, ArgumentTypeError

# name: (type, test, the test in words). Every test fails for NaN.
_RULES: dict[str, tuple[type, Callable[[Any], bool], str]] = {
    "n": (int, lambda x: x >= 1, "at least 1"),
    "max_tokens": (int, lambda x: x >= 1, "at least 1"),
    "temperature": (float, lambda x: 0 <= x <= sys.float_info.max, "finite and at least 0"),
    "top_p": (float, lambda x: 0 < x <= 1, "above 0 and at most 1"),
    "top_k": (int, lambda x: x >= -1, "at least 1, or 0 or -1 for no limit"),
    "min_p": (float, lambda x: 0 <= x <= 1, "from 0 to 1"),
    "repetition_penalty": (float, lambda x: 0 < x <= sys.float_info.max, "finite and above 0"),
    "presence_penalty": (float, lambda x: -2 <= x <= 2, "from -2 to 2"),
    "frequency_penalty": (float, lambda x: -2 <= x <= 2, "from -2 to 2"),
    "seed": (int, lambda x: -(2**63) <= x < 2**64, "within 64 bits"),
    "logprobs": (int, lambda x: x >= 0, "at least 0"),
}
# Where neither the caller nor the model's generation_config.json sets one of these.
_NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
MODEL_DEFAULTED = tuple(_NEUTRAL)
_OPTIONAL = {"max_tokens", "seed", "logprobs", *MODEL_DEFAULTED}


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """The options of one request. Names and defaults are vLLM's; docs/usage.md describes each."""

    n: int = 1
    max_tokens: int | None = 16
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    logprobs: int | None = None

    def __post_init__(self) -> None:
        for name, (kind, allowed, wording) in _RULES.items():
            value = getattr(self, name)
            if value is None and name in _OPTIONAL:
                continue
            _check_type(name, value, kind)
            if not allowed(value):
                raise ArgumentError(f"{name} must be {wording}, not {value!r}")
            object.__setattr__(self, name, kind(value))
        if self.seed == -1:  # Any seed, as in vLLM and llama.cpp.
            object.__setattr__(self, "seed", None)
        stop = _as_tuple("stop", [self.stop] if isinstance(self.stop, str) else self.stop, str)
        if "" in stop:
            raise ArgumentError("stop must not hold an empty string")
        stop_token_ids = _as_tuple("stop_token_ids", self.stop_token_ids, int)
        object.__setattr__(self, "stop", stop)
        object.__setattr__(self, "stop_token_ids", stop_token_ids)
        if not isinstance(self.ignore_eos, bool):
            raise ArgumentTypeError(f"ignore_eos must be True or False, not {self.ignore_eos!r}")

    def with_defaults(self, defaults: Mapping[str, float]) -> Self:
        """With the model's value, or else a neutral one, wherever the caller set none."""
        values: dict[str, Any] = {**_NEUTRAL, **defaults}
        return replace(self, **{k: v for k, v in values.items() if getattr(self, k) is None})


def _check_type(name: str, value: object, kind: type) -> None:
    accepted = {int: Integral, float: Real}.get(kind, kind)
    if isinstance(value, bool) or not isinstance(value, accepted):
        raise ArgumentTypeError(f"{name} must be of type {kind.__name__}, not {value!r}")


def _as_tuple(name: str, values: object, kind: type) -> tuple[Any, ...]:
    if values is None:
        return ()
    if not isinstance(values, Iterable):
        raise ArgumentTypeError(f"{name} must be a list, not {values!r}")
    items = tuple(values)
    for item in items:
        _check_type(f"each of {name}", item, kind)
    return tuple(map(kind, items))
