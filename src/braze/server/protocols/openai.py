"""What OpenAI's chat and completions formats share."""

import time
from abc import abstractmethod
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from braze.llm import SamplingParams, StructuredOutputsParams
from braze.server import limits
from braze.server.encoding import Encoded, Json, json_fragments, server_sent
from braze.server.errors import ApiError
from braze.server.events import Candidate, Echo, End, Event, Output, Usage
from braze.server.protocols.base import Protocol
from braze.server.protocols.fields import Fields, Idle
from braze.server.protocols.sampling import Compiled, GenerationBody, structured

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity; OpenAI uses this.
ACCOUNT_FIELDS = frozenset(
    {
        "user",
        "metadata",
        "safety_identifier",
        "service_tier",
        "store",
        "request_id",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
    }
)

TopCount = Annotated[int, Field(ge=0, le=limits.MAX_LOGPROBS)]


class JsonSchema(Fields):
    """A schema is always enforced, and the model is not shown it."""

    ignored = frozenset({"name", "description", "strict"})

    schema_: Json = Field(default={}, alias="schema")

    def params(self) -> StructuredOutputsParams:
        return structured(json=self.schema_)


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def params(self) -> StructuredOutputsParams | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            message = "response_format has a json_schema if, and only if, that is its type"
            raise ApiError(400, message, param="response_format")
        if self.json_schema is not None:
            return self.json_schema.params()
        return structured(json_object=True) if self.type == "json_object" else None


class StreamOptions(Fields):
    ignored = frozenset({"include_obfuscation"})
    idle = {"continuous_usage_stats": (False,)}

    include_usage: bool = False


class Body(GenerationBody):
    """What both routes take."""

    ignored = ACCOUNT_FIELDS | {"prediction"}
    idle: ClassVar[Idle] = {
        "best_of": (1,),
        "use_beam_search": (False,),
        "priority": (0,),
        "return_token_ids": (False,),
        "return_tokens_as_token_ids": (False,),
    }

    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Field(ge=1, le=limits.MAX_CHOICES)] = 1
    response_format: Compiled[ResponseFormat] | None = None
    prompt_logprobs: TopCount | None = None

    def params(self, **more: Any) -> SamplingParams:
        if self.stream and self.prompt_logprobs is not None:
            raise ApiError(400, "prompt_logprobs cannot be streamed", param="prompt_logprobs")
        answer_format = self.response_format.params() if self.response_format else None
        fields = {"n": self.n, "prompt_logprobs": self.prompt_logprobs}
        return self.sampling_params(answer_format, **fields | more)


class OpenAIProtocol(Protocol):
    """An answer is an object with a list of choices, and so is each chunk of a stream."""

    id_prefix: ClassVar[str]
    answer_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def _begin(self, body: Body, params: SamplingParams) -> None:
        """Keep what rendering needs to know of the request."""
        self._has_logprobs = params.logprobs is not None
        self._prompt_top_count = body.prompt_logprobs
        self._streams_usage = body.stream_options.include_usage
        self._head: Json = {
            "id": f"{self.id_prefix}-{self.request_id}",
            "object": self.chunk_object if body.stream else self.answer_object,
            "created": int(time.time()),
            "model": body.model or self.model,
        }

    @abstractmethod
    def _content(self, output: Output, *, is_chunk: bool) -> Json:
        """The fields of a choice that hold its text and logprobs."""

    def render(self, events: list[Event]) -> Iterator[str]:
        yield from json_fragments(self._answer(events))

    def stream_start(self, choices: int, prompt_tokens: int) -> Iterator[str]:
        return iter(())

    def stream_event(self, event: Event) -> Iterator[str]:
        match event:
            case Output(_, deltas, logprobs, prompt) if deltas or prompt or logprobs is not None:
                yield from self._chunk(choices=[self._choice(event, None, is_chunk=True)])
            case End(choice):
                nothing = Output(choice, [], () if self._has_logprobs else None)
                yield from self._chunk(choices=[self._choice(nothing, event, is_chunk=True)])
            case Usage() if self._streams_usage:
                yield from self._chunk(choices=[], usage=_usage(event), timings=_timings(event))

    def stream_end(self, error: ApiError | None) -> Iterator[str]:
        if error is not None:  # OpenAI's clients raise on this event.
            yield from server_sent(error.body())
        yield "data: [DONE]\n\n"

    def _answer(self, events: list[Event]) -> Json:
        outputs = {event.choice: event for event in events if isinstance(event, Output)}
        ends = sorted(event for event in events if isinstance(event, End))
        [usage] = (event for event in events if isinstance(event, Usage))

        def fragments(end: End) -> Iterator[str]:  # Only one choice's text is made at a time.
            yield from json_fragments(self._choice(outputs[end.choice], end, is_chunk=False))

        choices = [Encoded(fragments(end)) for end in ends]
        return self._head | {"choices": choices, "usage": _usage(usage)}

    def _choice(self, output: Output, end: End | None, *, is_chunk: bool) -> Json:
        choice = {"index": output.choice, **self._content(output, is_chunk=is_chunk)}
        if end is None:
            return choice | {"finish_reason": None}
        return choice | {"finish_reason": end.finish_reason, "stop_reason": end.stop_reason}

    def _chunk(self, **fields: object) -> Iterator[str]:
        return server_sent(self._head | fields)

    def _prompt_logprobs(self, prompt: Echo | None) -> Json:
        """VLLM's field of that name, if it was asked for."""

        def entries(most: int) -> Iterator[Json | None]:
            yield None
            for chosen, ranked in (prompt and prompt.logprobs) or ():
                yield {
                    str(each.token_id): {
                        "logprob": finite_logprob(each),
                        "rank": each.rank,
                        "decoded_token": each.utf8.decode(errors="replace"),
                    }
                    for each in (chosen, *ranked[:most])
                }

        count = self._prompt_top_count
        return {} if count is None else {"prompt_logprobs": entries(count)}


def token_name(utf8: bytes) -> str:
    """The token's text, or its bytes if it is part of a character: those would all look alike."""
    try:
        return utf8.decode()
    except UnicodeDecodeError:
        return bytes_name(utf8)


def bytes_name(utf8: bytes) -> str:
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in utf8)


def finite_logprob(candidate: Candidate) -> float:
    return max(_LOWEST_LOGPROB, candidate.logprob)


def _timings(usage: Usage) -> Json:
    """Under llama.cpp's names. A client that shares the processor cannot time a stream itself."""
    return {
        "prompt_ms": round(usage.prompt_seconds * 1000, 3),
        "predicted_ms": round(usage.decode_seconds * 1000, 3),
    }


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.generated_tokens,
        "total_tokens": usage.prompt_tokens + usage.generated_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
