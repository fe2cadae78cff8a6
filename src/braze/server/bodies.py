"""The bodies of requests, checked. No field that could change an answer is ever ignored."""

from itertools import islice
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator
from pydantic_core import from_json

from braze.llm import SamplingParams
from braze.server import limits
from braze.server.errors import ApiError

# Fields of OpenAI's that Braze cannot honour, with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "tool_calls": ([],),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "logit_bias": ({},),
    "echo": (False,),
    "suffix": ("",),
    "best_of": (1,),
    "store": (False,),
    "annotations": ([],),
    "include_obfuscation": (False,),
}
# These concern accounts, or tools, and never the answer.
_IRRELEVANT = {
    "user",
    "metadata",
    "safety_identifier",
    "service_tier",
    "prompt_cache_key",
    "parallel_tool_calls",
}
_SAMPLING = {
    "n",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "seed",
    "stop",
    "stop_token_ids",
    "ignore_eos",
}
# More than are known, so one of these is refused. Pydantic would list them all, however many.
_MOST_FIELDS = 64

Stop = Annotated[str, Field(max_length=limits.MAX_STOP_LENGTH)]
TopCount = Annotated[int, Field(ge=0, le=limits.MAX_LOGPROBS)]
TokenCount = Annotated[int, Field(ge=1)]


def _is_empty(name: str, value: object) -> bool:
    return value is None or name in _IRRELEVANT or value in _UNSUPPORTED.get(name, ())


def _meaningful(fields: Any) -> Any:
    if not isinstance(fields, dict):
        return fields
    return dict(islice((item for item in fields.items() if not _is_empty(*item)), _MOST_FIELDS))


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class StreamOptions(_Strict):
    include_usage: bool = False


class Body(_Strict):
    """What both routes take. `SamplingParams` checks the ranges of its own fields."""

    is_chat: ClassVar[bool]

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: TokenCount | None = None
    n: Annotated[int, Field(ge=1, le=limits.MAX_CHOICES)] = 1
    temperature: float = 1.0
    top_p: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    stop: Annotated[list[Stop], Field(max_length=limits.MAX_STOPS, fail_fast=True)] = []
    # vLLM's additions
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    stop_token_ids: Annotated[list[int], Field(max_length=limits.MAX_STOPS, fail_fast=True)] = []
    ignore_eos: bool = False

    @field_validator("stop", mode="before")
    @classmethod
    def _list_stops(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("stream_options", mode="before")
    @classmethod
    def _drop_empty_options(cls, options: Any) -> Any:
        return _meaningful(options)

    @classmethod
    def parse(cls, data: bytes) -> Self:
        if sum(map(data.count, (b",", b"[", b"{"))) > limits.MAX_BODY_VALUES:
            message = f"the body may hold at most {limits.MAX_BODY_VALUES:,} commas and brackets"
            raise ApiError(413, message)
        try:
            fields = from_json(data, allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(400, f"the body is not valid JSON: {error}") from None
        if not isinstance(fields, dict):
            raise ApiError(400, "the body must be a JSON object")
        try:
            return cls.model_validate(_meaningful(fields))
        except ValidationError as error:
            errors = error.errors(include_input=False)
            first = min(
                errors, key=lambda each: (each["type"] != "extra_forbidden", len(each["loc"]))
            )
            name = ".".join(map(str, first["loc"]))[:80]
            if first["type"] == "extra_forbidden":
                message = f"`{name}` is not supported"
                raise ApiError(400, message, code="unsupported_parameter", param=name) from None
            reason = first["msg"].removeprefix("Value error, ")
            raise ApiError(400, f"{name}: {reason}", param=name) from None

    def has_images(self) -> bool:
        return False

    def token_limit(self) -> int | None:
        """The most tokens that the client asked for, if it did."""
        return self.max_tokens

    def top_count(self) -> int | None:
        """How many of the likeliest tokens to report, or None for no logprobs at all."""
        raise NotImplementedError

    def sampling_params(self) -> SamplingParams:
        fields = self.model_dump(include=_SAMPLING)
        if self.top_p == 0:  # OpenAI takes it to mean the likeliest token.
            fields |= {"top_p": 1.0, "top_k": 1}
        return SamplingParams(
            max_tokens=self.token_limit() or (None if self.is_chat else 16),
            logprobs=self.top_count(),
            **fields,
        )


class Message(_Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: Any  # The engine checks it.
    name: str | None = None

    @field_validator("content")
    @classmethod
    def _limit_parts(cls, content: Any) -> Any:
        if isinstance(content, list) and len(content) > limits.MAX_MESSAGES:
            raise ValueError(f"a message may have at most {limits.MAX_MESSAGES} parts")
        return content


class ChatBody(Body):
    is_chat = True

    messages: Annotated[list[Message], Field(max_length=limits.MAX_MESSAGES, fail_fast=True)]
    max_completion_tokens: TokenCount | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0

    @field_validator("messages", mode="before")
    @classmethod
    def _drop_empty_fields(cls, messages: Any) -> Any:
        """Clients send an answer back as they got it, with every field that it lacks as null."""
        if not isinstance(messages, list):
            return messages
        return list(map(_meaningful, messages[: limits.MAX_MESSAGES + 1]))

    def conversation(self) -> list[dict[str, Any]]:
        """Chat templates know "developer" by its older name."""
        return [
            message.model_dump(exclude_none=True)
            | {"role": "system" if message.role == "developer" else message.role}
            for message in self.messages
        ]

    def has_images(self) -> bool:
        contents = (each.content for each in self.messages if isinstance(each.content, list))
        parts = (part for content in contents for part in content if isinstance(part, dict))
        return any(part.get("type") != "text" for part in parts)

    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def top_count(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
        return self.top_logprobs if self.logprobs else None


class CompletionBody(Body):
    is_chat = False

    prompt: Any
    logprobs: TopCount | None = None

    def prompts(self) -> list[object]:
        """`prompt` is text or token ids, or a list of either."""
        prompt = self.prompt
        several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        prompts = prompt if several else [prompt]
        if len(prompts) * self.n > limits.MAX_CHOICES:
            message = f"the number of prompts times n may be at most {limits.MAX_CHOICES}"
            raise ApiError(400, message, param="prompt")
        if not all(isinstance(each, str | list) for each in prompts):
            message = "prompt must be a string, a list of token ids, or a list of either"
            raise ApiError(400, message, param="prompt")
        return [each if isinstance(each, str) else {"prompt_token_ids": each} for each in prompts]

    def top_count(self) -> int | None:
        return self.logprobs
