"""What OpenAI's chat and completions formats share.

No field that could change an answer is ever ignored.
"""

import time
import uuid
from abc import abstractmethod
from collections.abc import Iterator
from itertools import islice
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from braze.llm import FinishReason, SamplingParams
from braze.server import limits
from braze.server.errors import ApiError
from braze.server.events import Candidate, End, Event, Text, Usage
from braze.server.protocols.base import Json, Protocol, json_fragments

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity; OpenAI uses this.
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
    if value is None or name in _IRRELEVANT:
        return True
    # In Python, True equals 1.
    return any(type(value) is type(each) and value == each for each in _UNSUPPORTED.get(name, ()))


def meaningful(fields: Any) -> Any:
    """An object without the fields that ask for nothing."""
    if not isinstance(fields, dict):
        return fields
    return dict(islice((item for item in fields.items() if not _is_empty(*item)), _MOST_FIELDS))


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class StreamOptions(Strict):
    include_usage: bool = False


class Body(Strict):
    """What both routes take. `SamplingParams` checks the ranges of its own fields.

    Those that are left as None take the model's defaults.
    """

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: TokenCount | None = None
    n: Annotated[int, Field(ge=1, le=limits.MAX_CHOICES)] = 1
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    stop: Annotated[list[Stop], Field(max_length=limits.MAX_STOPS, fail_fast=True)] = []
    # vLLM's additions
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    stop_token_ids: Annotated[list[int], Field(max_length=limits.MAX_STOPS, fail_fast=True)] = []
    ignore_eos: bool = False
    cache_salt: Annotated[str, Field(min_length=1)] | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _list_stops(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("stream_options", mode="before")
    @classmethod
    def _drop_empty_options(cls, options: Any) -> Any:
        return meaningful(options)

    @classmethod
    def parse(cls, fields: Json) -> Self:
        try:
            return cls.model_validate(meaningful(fields))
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

    def sampling_params(self, *, max_tokens: int | None, logprobs: int | None) -> SamplingParams:
        fields = self.model_dump(include=_SAMPLING)
        if self.top_p == 0:  # OpenAI takes it to mean the likeliest token.
            fields |= {"top_p": 1.0, "top_k": 1}
        return SamplingParams(max_tokens=max_tokens, logprobs=logprobs, **fields)


class OpenAIProtocol(Protocol):
    """An answer is an object with a list of choices, and so is each chunk of a stream."""

    id_prefix: ClassVar[str]
    answer_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def _begin(self, body: Body, params: SamplingParams) -> None:
        """Keep what rendering needs to know of the request."""
        self._has_logprobs = params.logprobs is not None
        self._streams_usage = body.stream_options.include_usage
        self._head: Json = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object if body.stream else self.answer_object,
            "created": int(time.time()),
            "model": body.model or self.model,
        }

    @abstractmethod
    def _content(self, text: Text, *, is_chunk: bool) -> Json:
        """The fields of a choice that hold its text and logprobs."""

    def render(self, events: list[Event]) -> Iterator[str]:
        texts = {event.choice: event for event in events if isinstance(event, Text)}
        ends = sorted(event for event in events if isinstance(event, End))
        [usage] = (event for event in events if isinstance(event, Usage))
        choices = [self._choice(texts[index], reason, is_chunk=False) for index, reason in ends]
        return json_fragments(self._head | {"choices": choices, "usage": _usage(usage)})

    def stream_start(self, choices: int) -> Iterator[str]:
        return iter(())

    def stream_event(self, event: Event) -> Iterator[str]:
        match event:
            case Text(_, text, logprobs) if text or logprobs is not None:
                yield from self._chunk(choices=[self._choice(event, None, is_chunk=True)])
            case End(choice, reason):
                nothing = Text(choice, "", () if self._has_logprobs else None)
                yield from self._chunk(choices=[self._choice(nothing, reason, is_chunk=True)])
            case Usage() if self._streams_usage:
                yield from self._chunk(choices=[], usage=_usage(event))

    def stream_end(self, error: ApiError | None) -> Iterator[str]:
        if error is not None:  # OpenAI's clients raise on this event.
            yield from _server_sent(error.body())
        yield "data: [DONE]\n\n"

    def _choice(self, text: Text, finish_reason: FinishReason | None, *, is_chunk: bool) -> Json:
        content = self._content(text, is_chunk=is_chunk)
        return {"index": text.choice, **content, "finish_reason": finish_reason}

    def _chunk(self, **fields: object) -> Iterator[str]:
        return _server_sent(self._head | fields)


def token_name(candidate: Candidate) -> str:
    """The token's text, or its bytes if it is part of a character: those would all look alike."""
    try:
        return candidate.utf8.decode()
    except UnicodeDecodeError:
        return bytes_name(candidate)


def bytes_name(candidate: Candidate) -> str:
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in candidate.utf8)


def finite_logprob(candidate: Candidate) -> float:
    return max(_LOWEST_LOGPROB, candidate.logprob)


def _server_sent(value: Json) -> Iterator[str]:
    yield "data: "
    yield from json_fragments(value)
    yield "\n\n"


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.generated_tokens,
        "total_tokens": usage.prompt_tokens + usage.generated_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
