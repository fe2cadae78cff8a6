"""What an embedding or a score is asked for with, and returned in. Names follow vLLM's."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, Self

from braze.errors import ArgumentError, ArgumentTypeError
from braze.llm.sampling.keywords import check_keywords


@dataclass(kw_only=True)
class PoolingParams:
    """Fields that are left as None follow the model's files.

    Attributes:
        dimensions: Keep this many of an embedding's first values, before it is normalised.
        use_activation: Whether to normalise an embedding, or to apply a reranker's activation.
        normalize: The older name of `use_activation`.
        truncate_prompt_tokens: Cut each text or pair to this many tokens; -1 is `max_model_len`.
        truncation: Whether to cut what is over `max_model_len` anyway. If not, it is refused.
        truncation_side: The end that is cut off.
        prompt_name: Which of the model's prompts goes before each text.
        add_special_tokens: Whether a text gets tokens such as `[CLS]`. Token ids never do.
    """

    dimensions: int | None = None
    use_activation: bool | None = None
    normalize: bool | None = None
    truncate_prompt_tokens: int | None = None
    truncation: bool = True
    truncation_side: Literal["left", "right"] | None = None
    prompt_name: str | None = None
    add_special_tokens: bool = True

    def __new__(cls, **values: object) -> Self:
        check_keywords(cls, values)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for names, kind, words in (
            (("dimensions", "truncate_prompt_tokens"), int, "an integer"),
            (("use_activation", "normalize", "truncation", "add_special_tokens"), bool, "a bool"),
            (("prompt_name",), str, "a string"),
        ):
            for name in names:
                if (value := getattr(self, name)) is not None and type(value) is not kind:
                    raise ArgumentTypeError(f"{name} must be {words}, not {value!r:.80}")
        if self.dimensions is not None and self.dimensions < 1:
            raise ArgumentError(f"dimensions must be at least 1, not {self.dimensions}")
        if (tokens := self.truncate_prompt_tokens) is not None and tokens < 1 and tokens != -1:
            raise ArgumentError(f"truncate_prompt_tokens must be -1 or at least 1, not {tokens}")
        if self.truncation_side not in (None, "left", "right"):
            raise ArgumentError(
                f'truncation_side must be "left" or "right", not {self.truncation_side!r:.80}'
            )
        if {self.normalize, self.use_activation} == {True, False}:
            raise ArgumentError("normalize and use_activation are one setting, but they differ")

    @property
    def activates(self) -> bool | None:
        return self.normalize if self.use_activation is None else self.use_activation

    def with_tokenization(self, options: object) -> Self:
        """A checked copy, with vLLM's `tokenization_kwargs` applied."""
        if not isinstance(options, Mapping):
            raise ArgumentTypeError(f"tokenization_kwargs must be a dict, not {options!r:.80}")
        for name in options:
            if name not in _TOKENIZATION:
                raise ArgumentError(
                    f"tokenization_kwargs may hold {', '.join(_TOKENIZATION)}, not {name!r:.80}"
                )
        changes = dict(options)
        length = changes.pop("max_length", None)
        if changes.get("truncation"):
            changes.setdefault(
                "truncate_prompt_tokens", length or self.truncate_prompt_tokens or -1
            )
        elif length is not None:
            raise ArgumentError("max_length in tokenization_kwargs needs truncation=True")
        return replace(self, **changes)


_TOKENIZATION = (
    "truncate_prompt_tokens",
    "truncation",
    "truncation_side",
    "max_length",
    "add_special_tokens",
)


@dataclass(frozen=True, slots=True)
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass(frozen=True, slots=True)
class EmbeddingRequestOutput:
    prompt_token_ids: list[int]
    outputs: EmbeddingOutput


@dataclass(frozen=True, slots=True)
class ScoringOutput:
    score: float


@dataclass(frozen=True, slots=True)
class ScoringRequestOutput:
    prompt_token_ids: list[int]
    outputs: ScoringOutput
