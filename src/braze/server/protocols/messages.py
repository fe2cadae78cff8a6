"""Anthropic's Messages."""

import json
import re
from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal

from pydantic import Field
from pydantic_core import from_json

from braze.llm import CallStart, ChatOptions, Reasoning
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
from braze.server.protocols.fields import Fields, Idle
from braze.server.protocols.sampling import (
    Compiled,
    GenerationBody,
    Stops,
    TokenCount,
    Tools,
    structured,
)

# Claude Code starts its system prompt with a line for Anthropic's accounts. It changes with every
# request, so it would keep the whole conversation out of the prefix cache.
_BILLING_HEADER = "x-anthropic-billing-header:"
_THINKING = {"enable_thinking": True, "thinking": True}  # Templates read one or the other.
# A thinking budget is a target. These are the least that stand for each effort.
_EFFORTS = ((16384, "high"), (4096, "medium"), (0, "low"))


class BlockFields(Fields):
    ignored = frozenset({"cache_control", "citations", "parsed_output", "signature"})
    idle = {"caller": ({"type": "direct"},), "status": ("completed",)}


class TextBlock(BlockFields):
    type: Literal["text"]
    text: str

    def part(self) -> Json:
        return text_part(self.text)


class ImageSource(Fields):
    type: Literal["base64"]
    media_type: str
    data: str


class ImageBlock(BlockFields):
    type: Literal["image"]
    source: Annotated[ImageSource, Field(discriminator="type")]

    def part(self) -> Json:
        return image_part(f"data:{self.source.media_type};base64,{self.source.data}")


class ThinkingBlock(BlockFields):
    ignored = BlockFields.ignored | {"data"}  # Only its maker could read it.

    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(BlockFields):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ToolResultBlock(BlockFields):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Parts[Annotated[TextBlock | ImageBlock, Field(discriminator="type")]] = []
    is_error: bool = False


AnyBlock = TextBlock | ImageBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock


class Message(Fields):
    role: Literal["system", "user", "assistant"]
    content: Parts[Annotated[AnyBlock, Field(discriminator="type")]]

    def add_to(self, conversation: Conversation) -> None:
        for block in self.content:
            if isinstance(block, ThinkingBlock):
                conversation.reason(block.thinking)
            elif isinstance(block, ToolUseBlock):
                conversation.call(block.id, block.name, json.dumps(block.input, ensure_ascii=False))
            elif isinstance(block, ToolResultBlock):
                failure = [text_part("Error:")] if block.is_error else []
                parts = [each.part() for each in block.content]
                conversation.give_result(block.tool_use_id, failure + parts)
            else:
                conversation.say(self.role, [block.part()])


class Tool(Function):
    ignored = frozenset({"cache_control", "eager_input_streaming"})
    idle = {"defer_loading": (False,), "allowed_callers": (["direct"],)}

    type: Literal["custom"] = "custom"
    parameters: Json = Field(alias="input_schema")


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False

    def chat_form(self) -> str | Json:
        if self.type == "tool":
            return named_choice(self.name)
        return "required" if self.type == "any" else self.type


class Thinking(Fields):
    ignored = frozenset({"display"})  # It must be sent back as text, so it is always shown.

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: TokenCount | None = None


class OutputFormat(Fields):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(Fields):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: Compiled[OutputFormat] | None = None


class PromptFields(Fields):
    """What `count_tokens` takes too."""

    ignored = frozenset({"cache_control", "metadata", "service_tier", "speed", "inference_geo"})
    idle: ClassVar[Idle] = {
        "mcp_servers": ([],),
        "context_management": (
            {},
            {"edits": []},
            {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},  # from Claude Code
        ),
    }

    model: str | None = None
    messages: Row[Message]
    system: Parts[TextBlock] = []
    tools: Tools[Tool] = []
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking = Thinking(type="disabled")
    output_config: OutputConfig = OutputConfig()
    chat_template_kwargs: Json | None = None

    def chat(self) -> Chat:
        """A last turn of the assistant's is continued."""
        conversation = Conversation()
        system = (block for block in self.system if block.text)
        conversation.say("system", [each.part() for each in system if not _is_billing(each.text)])
        for message in self.messages:
            message.add_to(conversation)
        messages = conversation.messages()
        if messages[-1:] == [{"role": "assistant", "content": ""}]:
            messages.pop()
        continues = bool(messages) and messages[-1]["role"] == "assistant"
        given = self.chat_template_kwargs or {}
        is_off = self.thinking.type == "disabled" and given.keys().isdisjoint(_THINKING)
        options = ChatOptions(
            tools=[each.tool() for each in self.tools] or None,
            tool_choice=self.tool_choice.chat_form(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            chat_template_kwargs=self._thinking_variables() | given,
            reasoning_effort="none" if is_off else None,
            add_generation_prompt=not continues,
            continue_final_message=continues,
        )
        return Chat(messages, options)

    def _thinking_variables(self) -> Json:
        """Thinking is allowed here, not demanded, so a model that cannot think still answers."""
        if self.thinking.type == "disabled":
            return {}
        variables: Json = dict(_THINKING)
        if effort := self.output_config.effort:
            variables["reasoning_effort"] = "high" if effort in ("xhigh", "max") else effort
        elif budget := self.thinking.budget_tokens:
            variables["reasoning_effort"] = next(
                name for least, name in _EFFORTS if budget >= least
            )
        return variables


def _is_billing(text: str) -> bool:
    return text.startswith(_BILLING_HEADER) and "\n" not in text.rstrip()


class MessagesBody(PromptFields, GenerationBody):
    max_tokens: TokenCount
    stop_sequences: Stops = []
    output_format: Compiled[OutputFormat] | None = None  # The older place of its `format`.


class MessagesProtocol(BlockProtocol):
    path = "/v1/messages"
    ping = 'event: ping\ndata: {"type":"ping"}\n\n'

    def parse(self, fields: Json) -> GenerationRequest:
        body = MessagesBody.parse(fields)
        given = body.output_config.format or body.output_format
        params = body.sampling_params(
            structured(json=given.schema_) if given else None,
            max_tokens=body.max_tokens,
            stop=[*body.stop_sequences, *(body.stop or ())],
        )
        # Some models always think. A client that did not ask for that reads `content[0].text`.
        self._shows_reasoning = body.thinking.type != "disabled"
        self._max_tokens = body.max_tokens
        self._head: Json = {
            "id": f"msg_{self.request_id}",
            "type": "message",
            "role": "assistant",
            "model": body.model or self.model,
        }
        return GenerationRequest(
            model=body.model,
            params=params,
            needed_tokens=1,  # `max_tokens` is required, so clients send more than they need.
            stream=body.stream,
            cache_salt=body.cache_salt,
            chat=body.chat(),
        )

    def stream_start(self, choices: int, prompt_tokens: int) -> Iterator[str]:
        nothing: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        usage = _usage(Usage(prompt_tokens, 0, 0))
        return _event("message_start", message=self._head | nothing | {"usage": usage})

    def stream_end(self, error: ApiError | None) -> Iterator[str]:
        return iter(()) if error is None else server_sent(error.anthropic_body(), "error")

    def _answer(self, end: End, usage: Usage) -> Json:
        content = [_block(block) for block in self._blocks]
        return self._head | {"content": content, **self._stop(end, usage), "usage": _usage(usage)}

    def _open(self, index: int) -> Iterator[str]:
        return _event("content_block_start", index=index, content_block=_block(self._blocks[index]))

    def _fill(self, index: int, text: str) -> Iterator[str]:
        match self._blocks[index].start:
            case CallStart():
                delta = {"type": "input_json_delta", "partial_json": text}
            case Reasoning():
                delta = {"type": "thinking_delta", "thinking": text}
            case _:
                delta = {"type": "text_delta", "text": text}
        return _event("content_block_delta", index=index, delta=delta)

    def _close(self, index: int) -> Iterator[str]:
        return _event("content_block_stop", index=index)

    def _finish(self, end: End, usage: Usage) -> Iterator[str]:
        yield from _event("message_delta", delta=self._stop(end, usage), usage=_usage(usage))
        yield from _event("message_stop")

    def _stop(self, end: End, usage: Usage) -> Json:
        if isinstance(end.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": end.stop_reason}
        reason = "tool_use" if end.finish_reason == "tool_calls" else "end_turn"
        if end.finish_reason == "length":
            is_spent = usage.generated_tokens >= self._max_tokens
            reason = "max_tokens" if is_spent else "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": None}


def _block(block: Block) -> Json:
    match block.start:
        case CallStart(_, call_id, name):
            return {"type": "tool_use", "id": call_id, "name": name, "input": _input(block.text)}
        case Reasoning():
            # Some clients send back only thinking that is signed. Ours is never checked.
            return {"type": "thinking", "thinking": block.text, "signature": "unsigned"}
    return {"type": "text", "text": block.text}


def _input(arguments: str) -> Encoded:
    """It must be an object, so a call that was cut off has no arguments. It is ASCII too."""
    try:
        from_json(arguments, allow_inf_nan=False)
    except ValueError:
        return Encoded(["{}"])
    return Encoded([re.sub(r"[^\x00-\x7f]+", lambda text: encode(text[0])[1:-1], arguments)])


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.generated_tokens,
    }


def _event(kind: str, **fields: object) -> Iterator[str]:
    return server_sent({"type": kind, **fields}, kind)
