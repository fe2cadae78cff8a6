"""OpenAI's Responses. Nothing is stored, so every request brings its whole conversation."""

import time
from collections.abc import Iterator
from itertools import count
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from braze.llm import CallStart, ChatOptions, Reasoning, StructuredOutputsParams
from braze.server.encoding import Encoded, Json, encode, server_sent
from braze.server.errors import ApiError
from braze.server.events import End, Usage
from braze.server.protocols.base import Chat, GenerationRequest
from braze.server.protocols.blocks import Block, BlockProtocol
from braze.server.protocols.conversation import (
    Conversation,
    Function,
    Parts,
    Row,
    image_part,
    named_choice,
    text_part,
)
from braze.server.protocols.fields import Fields, unsupported
from braze.server.protocols.openai import ACCOUNT_FIELDS, JsonSchema
from braze.server.protocols.sampling import (
    Compiled,
    Effort,
    GenerationBody,
    TokenCount,
    Tools,
    structured,
)

_NOT_STORED = "this server stores no responses; send the whole conversation as `input`"


class TextPart(Fields):
    ignored = frozenset({"annotations", "logprobs", "parsed", "prompt_cache_breakpoint"})

    type: Literal["text", "input_text", "output_text", "reasoning_text", "summary_text"]
    text: str

    def part(self) -> Json:
        return text_part(self.text)


class ImagePart(Fields):
    ignored = frozenset({"prompt_cache_breakpoint"})

    type: Literal["input_image"]
    image_url: str
    detail: str = "auto"

    def part(self) -> Json:
        return image_part(self.image_url, self.detail)


Part = Annotated[TextPart | ImagePart, Field(discriminator="type")]


class ItemFields(Fields):
    ignored = frozenset({"id", "status", "phase", "parsed_arguments", "provider_data"})
    idle = {"caller": ({"type": "direct"},), "async": (False,)}


class MessageItem(ItemFields):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts[Part]

    def add_to(self, conversation: Conversation) -> None:
        conversation.say(self.role, [each.part() for each in self.content])


class ReasoningItem(ItemFields):
    ignored = ItemFields.ignored | {"encrypted_content"}  # Only its maker could read it.

    type: Literal["reasoning"]
    content: Row[TextPart] = []
    summary: Row[TextPart] = []

    def add_to(self, conversation: Conversation) -> None:
        for part in self.content or self.summary:
            conversation.reason(part.text)


class CallItem(ItemFields):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str

    def add_to(self, conversation: Conversation) -> None:
        conversation.call(self.call_id, self.name, self.arguments)


class ResultItem(ItemFields):
    ignored = ItemFields.ignored | {"name"}

    type: Literal["function_call_output"]
    call_id: str
    output: Parts[Part]

    def add_to(self, conversation: Conversation) -> None:
        conversation.give_result(self.call_id, [each.part() for each in self.output])


def _typed(item: object) -> object:
    if not isinstance(item, dict):
        return item
    if item.get("type") == "item_reference":
        raise ValueError(_NOT_STORED)
    return item | {"type": item.get("type") or "message"}


Item = Annotated[
    MessageItem | ReasoningItem | CallItem | ResultItem,
    Field(discriminator="type"),
    BeforeValidator(_typed),
]


class FunctionTool(Function):
    ignored = frozenset({"output_schema"})
    idle = {"defer_loading": (False,), "async": (False,), "allowed_callers": (["direct"],)}

    type: Literal["function"]


class TextFormat(JsonSchema):
    type: Literal["text", "json_object", "json_schema"]


class TextOptions(Fields):
    idle = {"verbosity": ("medium",)}

    format: TextFormat = TextFormat(type="text")

    def params(self) -> StructuredOutputsParams | None:
        if self.format.type == "json_object":
            return structured(json_object=True)
        return self.format.params() if self.format.type == "json_schema" else None


class ReasoningOptions(Fields):
    ignored = frozenset({"summary", "generate_summary"})  # The reasoning is given whole.
    idle = {"context": ("auto",), "mode": ("standard",)}

    effort: Effort | None = None


class ResponsesBody(GenerationBody):
    # `max_tool_calls` counts only the tools that a server runs itself.
    ignored = ACCOUNT_FIELDS | {"client_metadata", "stream_options", "max_tool_calls"}
    idle = {"background": (False,), "truncation": ("disabled",), "top_logprobs": (0,)}

    input: Row[Item] = []
    instructions: str | None = None
    max_output_tokens: TokenCount | None = None
    tools: Tools[Annotated[FunctionTool, Field(discriminator="type")]] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    text: Compiled[TextOptions] = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: Row[str] = []
    chat_template_kwargs: Json | None = None

    @field_validator("input", mode="before")
    @classmethod
    def _list_input(cls, items: object) -> object:
        return [{"role": "user", "content": items}] if isinstance(items, str) else items

    def chat(self) -> Chat:
        conversation = Conversation()
        if self.instructions:
            conversation.say("system", [text_part(self.instructions)])
        for item in self.input:
            item.add_to(conversation)
        match self.tool_choice:
            case {"type": "function", "name": str(name), **others} if not others:
                tool_choice: str | Json = named_choice(name)
            case "auto" | "none" | "required":
                tool_choice = self.tool_choice
            case _:
                raise unsupported("tool_choice", "give auto, none, required or one function")
        options = ChatOptions(
            tools=[each.tool() for each in self.tools] or None,
            tool_choice=tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            chat_template_kwargs=self.chat_template_kwargs,
            reasoning_effort=self.reasoning.effort,
        )
        return Chat(conversation.messages(), options)


class ResponsesProtocol(BlockProtocol):
    path = "/v1/responses"

    def parse(self, fields: Json) -> GenerationRequest:
        for name in ("previous_response_id", "conversation"):
            if fields.get(name) is not None:
                raise unsupported(name, _NOT_STORED)
        body = ResponsesBody.parse(fields)
        if "message.output_text.logprobs" in body.include:
            raise unsupported("include", "logprobs come from /v1/chat/completions")
        chat = body.chat()
        self._numbers = count()
        self._head: Json = {
            "id": f"resp_{self.request_id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": body.model or self.model,
            "store": False,
            "tools": Encoded([encode([tool.model_dump() for tool in body.tools])]),
            **body.model_dump(
                include={"tool_choice", "parallel_tool_calls", "max_output_tokens", "reasoning"}
            ),
        }
        return GenerationRequest(
            model=body.model,
            params=body.sampling_params(body.text.params(), max_tokens=body.max_output_tokens),
            needed_tokens=body.max_output_tokens or 1,
            stream=body.stream,
            cache_salt=body.cache_salt,
            chat=chat,
        )

    def stream_start(self, choices: int, prompt_tokens: int) -> Iterator[str]:
        for name in ("created", "in_progress"):
            yield from self._event(name, response=self._response("in_progress"))

    def stream_end(self, error: ApiError | None) -> Iterator[str]:
        if error is not None:
            code = "rate_limit_exceeded" if error.status == 429 else "server_error"
            failed = self._response("failed") | {"error": {"code": code, "message": str(error)}}
            # The client raises only on an event that has an `error`.
            yield from self._event("failed", response=failed, **error.body())

    def _answer(self, end: End, usage: Usage) -> Json:
        is_cut_off = end.finish_reason == "length"
        return self._response("incomplete" if is_cut_off else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut_off else None,
            "output": [self._item(index) for index in range(len(self._blocks))],
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": usage.generated_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.generated_tokens,
            },
        }

    def _open(self, index: int) -> Iterator[str]:
        item = self._item(index) | {"status": "in_progress"}
        parts, item = item.get("content", ()), item | ({"content": []} if "content" in item else {})
        yield from self._event("output_item.added", output_index=index, item=item)
        for part in parts:
            yield from self._event("content_part.added", **self._place(index), part=part)

    def _fill(self, index: int, text: str) -> Iterator[str]:
        name, more = _streamed_as(self._blocks[index])
        return self._event(f"{name}.delta", **self._place(index), delta=text, **more)

    def _close(self, index: int) -> Iterator[str]:
        block, item, place = self._blocks[index], self._item(index), self._place(index)
        name, more = _streamed_as(block)
        if isinstance(block.start, CallStart):
            more = {"name": block.start.name, "arguments": item["arguments"]}
            yield from self._event(f"{name}.done", **place, **more)
        for part in item.get("content", ()):
            yield from self._event(f"{name}.done", **place, text=part["text"], **more)
            yield from self._event("content_part.done", **place, part=part)
        yield from self._event("output_item.done", output_index=index, item=item)

    def _finish(self, end: End, usage: Usage) -> Iterator[str]:
        response = self._answer(end, usage)
        return self._event(response["status"], response=response)

    def _response(self, status: str) -> Json:
        return self._head | {"status": status, "output": [], "error": None, "usage": None}

    def _item(self, index: int) -> Json:
        block, is_last = self._blocks[index], index == len(self._blocks) - 1
        is_cut_off = is_last and self._end is not None and self._end.finish_reason == "length"
        item = {"id": self._item_id(index), "status": "incomplete" if is_cut_off else "completed"}
        match block.start:
            case CallStart(_, call_id, name):
                call = {"call_id": call_id, "name": name, "arguments": block.text}
                return {"type": "function_call", **item, **call}
            case Reasoning():
                part: Json = {"type": "reasoning_text", "text": block.text}
                return {"type": "reasoning", **item, "summary": [], "content": [part]}
        part = {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
        return {"type": "message", **item, "role": "assistant", "content": [part]}

    def _item_id(self, index: int) -> str:
        prefix = {CallStart: "fc", Reasoning: "rs"}.get(type(self._blocks[index].start), "msg")
        return f"{prefix}_{self.request_id}{index}"

    def _place(self, index: int) -> Json:
        place = {"item_id": self._item_id(index), "output_index": index}
        is_call = isinstance(self._blocks[index].start, CallStart)
        return place if is_call else place | {"content_index": 0}

    def _event(self, name: str, /, **fields: object) -> Iterator[str]:
        kind = f"response.{name}"
        return server_sent({"type": kind, "sequence_number": next(self._numbers), **fields}, kind)


def _streamed_as(block: Block) -> tuple[str, Json]:
    """The name of the events that carry a block's text, and what else those must hold."""
    if isinstance(block.start, CallStart):
        return "function_call_arguments", {}
    if isinstance(block.start, Reasoning):
        return "reasoning_text", {}
    return "output_text", {"logprobs": []}
