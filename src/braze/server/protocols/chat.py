"""OpenAI's chat completions."""

from collections.abc import Iterator
from typing import Any, ClassVar, Literal

from pydantic import field_validator, model_validator

from braze.llm import CallArguments, CallStart, ChatOptions, Content, Delta, Reasoning
from braze.server import limits
from braze.server.encoding import Json
from braze.server.errors import ApiError
from braze.server.events import Candidate, Event, Output, Position
from braze.server.protocols.base import Chat, GenerationRequest
from braze.server.protocols.conversation import Function, Row
from braze.server.protocols.fields import Fields, Idle
from braze.server.protocols.openai import Body, OpenAIProtocol, TopCount, finite_logprob, token_name
from braze.server.protocols.sampling import Effort, TokenCount, Tools


class Tool(Fields):
    ignored = frozenset({"cache_control"})

    type: Literal["function"] = "function"
    function: Function


class CalledFunction(Fields):
    ignored = frozenset({"parsed_arguments"})

    name: str
    arguments: Any = "{}"  # The engine checks it.


class Call(Fields):
    ignored = frozenset({"index", "provider_specific_fields"})

    id: str
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Fields):
    """Clients send an answer back as they got it, with whatever they have added to it."""

    ignored = frozenset({"parsed", "cache_control", "provider_specific_fields"})
    idle: ClassVar[Idle] = {"annotations": ([],), "tool_calls": ([],)}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Any  # The engine checks it.
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Row[Call] | None = None
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _let_the_assistant_say_nothing(cls, fields: Any) -> Any:
        is_answer = isinstance(fields, dict) and fields.get("role") == "assistant"
        return fields | {"content": ""} if is_answer and fields.get("content") is None else fields

    @field_validator("content")
    @classmethod
    def _limit_parts(cls, content: Any) -> Any:
        if isinstance(content, list) and len(content) > limits.MAX_MESSAGES:
            raise ValueError(f"a message may have at most {limits.MAX_MESSAGES} parts")
        return content


class ChatFields(Fields):
    """Those that make the prompt."""

    messages: Row[Message]
    tools: Tools[Tool] = []
    tool_choice: Any = None  # The engine checks it.
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    chat_template_kwargs: Json | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    def chat(self) -> Chat:
        messages = [
            # Chat templates know "developer" by its older name.
            message.model_dump(exclude_none=True)
            | {"role": "system" if message.role == "developer" else message.role}
            for message in self.messages
        ]
        adds_prompt = self.add_generation_prompt
        if adds_prompt is None:
            adds_prompt = not self.continue_final_message
        options = ChatOptions(
            tools=[each.function.tool() for each in self.tools] or None,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            chat_template_kwargs=self.chat_template_kwargs,
            reasoning_effort=self.reasoning_effort,
            add_generation_prompt=adds_prompt,
            continue_final_message=self.continue_final_message,
        )
        return Chat(messages, options)


class ChatBody(Body, ChatFields):
    idle = {
        **Body.idle,
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "verbosity": ("medium",),
        "echo": (False,),
        "add_special_tokens": (False,),
        "include_reasoning": (True,),
    }

    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0


class ChatProtocol(OpenAIProtocol):
    path = "/v1/chat/completions"
    id_prefix = "chatcmpl"
    answer_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def parse(self, fields: Json) -> GenerationRequest:
        body = ChatBody.parse(fields)
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
        max_tokens = body.max_completion_tokens or body.max_tokens
        params = body.params(
            max_tokens=max_tokens, logprobs=body.top_logprobs if body.logprobs else None
        )
        self._begin(body, params)
        self._top_count = body.top_logprobs
        return GenerationRequest(
            model=body.model,
            params=params,
            needed_tokens=max_tokens or 1,
            stream=body.stream,
            cache_salt=body.cache_salt,
            chat=body.chat(),
        )

    def stream_start(self, choices: int, prompt_tokens: int) -> Iterator[str]:
        delta = {"role": "assistant", "content": ""}
        for index in range(choices):
            yield from self._chunk(
                choices=[{"index": index, "delta": delta, "finish_reason": None}]
            )

    def _answer(self, events: list[Event]) -> Json:
        prompt = next(event.prompt for event in events if isinstance(event, Output))
        return super()._answer(events) | self._prompt_logprobs(prompt)

    def _content(self, output: Output, *, is_chunk: bool) -> Json:
        positions = output.logprobs
        logprobs = None if positions is None else {"content": map(self._entry, positions)}
        fields = _fields(output.deltas)
        if is_chunk:
            return {"delta": fields or {"content": ""}, "logprobs": logprobs}
        for call in fields.get("tool_calls", ()):
            del call["index"]
        message = {"role": "assistant", "content": None if "tool_calls" in fields else ""}
        return {"message": message | fields, "logprobs": logprobs}

    def _entry(self, position: Position) -> Json:
        top = list(map(_describe, position.ranked[: self._top_count]))
        return _describe(position.chosen) | {"top_logprobs": top}


def _fields(deltas: list[Delta]) -> Json:
    """Those of a message that `deltas` add to. Clients want each call listed only once."""
    texts: dict[str, list[str]] = {}
    calls: dict[int, Json] = {}
    arguments: dict[int, list[str]] = {}
    for delta in deltas:
        match delta:
            case Content(text):
                texts.setdefault("content", []).append(text)
            case Reasoning(text):
                texts.setdefault("reasoning", []).append(text)
            case CallStart(index, call_id, name):
                calls[index] = {"id": call_id, "type": "function", "function": {"name": name}}
            case CallArguments(index, text):
                calls.setdefault(index, {"function": {}})
                arguments.setdefault(index, []).append(text)
    for index, call in calls.items():
        call["index"], call["function"]["arguments"] = index, "".join(arguments.get(index, ()))
    fields: Json = {name: "".join(pieces) for name, pieces in texts.items()}
    return fields | {"tool_calls": list(calls.values())} if calls else fields


def _describe(candidate: Candidate) -> Json:
    return {
        "token": token_name(candidate.utf8),
        "logprob": finite_logprob(candidate),
        "bytes": list(candidate.utf8),
    }
