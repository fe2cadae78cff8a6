"""The fields that steer sampling, which every wire format takes under vLLM's names."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BeforeValidator, Field, field_validator

from braze.llm import SamplingParams, StructuredOutputsParams
from braze.server import limits
from braze.server.encoding import Json, encode
from braze.server.errors import ApiError
from braze.server.protocols.fields import Fields
from braze.server.workers import move_to

T = TypeVar("T")


def _limit_size(value: object) -> object:
    if len(encode(value)) > limits.MAX_SCHEMA_BYTES:
        raise ValueError(f"may take at most {limits.MAX_SCHEMA_BYTES:,} bytes as JSON")
    return value


def _listed(stop: object) -> object:
    return [stop] if isinstance(stop, str) else stop


Compiled = Annotated[T, BeforeValidator(_limit_size)]  # It becomes part of a grammar.
Tools = Compiled[Annotated[list[T], Field(max_length=limits.MAX_TOOLS, fail_fast=True)]]
TokenCount = Annotated[int, Field(ge=1)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_Phrase = Annotated[str, Field(max_length=limits.MAX_STOP_LENGTH)]
_Few = Annotated[list[T], Field(max_length=limits.MAX_STOPS, fail_fast=True)]
_Many = Annotated[list[T], Field(max_length=limits.MAX_LISTED_TOKENS, fail_fast=True)]
Stops = Annotated[_Few[_Phrase], BeforeValidator(_listed)]


def structured(**fields: Any) -> StructuredOutputsParams:
    move_to("grammars")
    return StructuredOutputsParams(**fields)


class StructuredOutputs(Fields):
    """vLLM's. The engine checks that exactly one is given."""

    ignored = frozenset({"disable_fallback"})

    schema_: Any = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Annotated[list[str], Field(fail_fast=True)] | None = None
    grammar: str | None = None
    disable_any_whitespace: bool | None = None
    disable_additional_properties: bool | None = None
    whitespace_pattern: str | None = None

    def params(self) -> StructuredOutputsParams:
        return structured(**self.model_dump(by_alias=True, exclude_none=True))


class Sampling(Fields):
    """`SamplingParams` checks their ranges. Those that are left out take the model's defaults."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop: Stops | None = None
    stop_token_ids: _Few[int] | None = None
    ignore_eos: bool | None = None
    min_tokens: int | None = None
    logit_bias: dict[str, float] | None = None
    bad_words: _Many[_Phrase] | None = None
    allowed_token_ids: _Many[int] | None = None
    truncate_prompt_tokens: int | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _limit_biases(cls, bias: object) -> object:
        if isinstance(bias, dict) and len(bias) > limits.MAX_LISTED_TOKENS:
            raise ValueError(f"may have at most {limits.MAX_LISTED_TOKENS} tokens")
        return bias


class GenerationBody(Sampling):
    """What every route that generates takes."""

    model: str | None = None
    stream: bool = False
    cache_salt: Annotated[str, Field(min_length=1)] | None = None
    structured_outputs: Compiled[StructuredOutputs] | None = None

    def sampling_params(
        self, answer_format: StructuredOutputsParams | None, **more: Any
    ) -> SamplingParams:
        """`answer_format` is what the wire format's own field asks for."""
        fields: Json = self.model_dump(include=set(Sampling.model_fields), exclude_none=True)
        if self.top_p == 0:  # OpenAI takes it to mean the likeliest token.
            fields |= {"top_p": 1.0, "top_k": 1}
        if self.structured_outputs is not None:
            if answer_format is not None:
                message = "the answer's format is given twice; leave out structured_outputs"
                raise ApiError(400, message, param="structured_outputs")
            answer_format = self.structured_outputs.params()
        return SamplingParams(structured_outputs=answer_format, **fields | more)
