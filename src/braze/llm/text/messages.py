"""Checks a conversation, and brings it into the form that chat templates expect."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from braze.errors import ArgumentError, ArgumentTypeError
from braze.llm.deltas import ToolCall
from braze.llm.text.chat_options import check_tool_name

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")  # Templates differ in the name.


def read_messages(messages: object, *, sees: bool) -> tuple[list[dict[str, Any]], list[object]]:
    """The messages, and the source of each image in them.

    Content is a string or a list of parts. Only the templates of models that see take the list.
    """
    if isinstance(messages, str) or not isinstance(messages, Sequence):
        raise ArgumentTypeError(f"a conversation is a list of messages, not {messages!r:.80}")
    if not messages:
        raise ArgumentError("the conversation is empty")
    conversation = []
    pictures: list[object] = []
    for message in messages:
        fields = dict(message) if isinstance(message, Mapping) else {}
        _read_calls_and_reasoning(fields)
        content = fields.get("content")
        if not (isinstance(fields.get("role"), str) and isinstance(content, str | list | tuple)):
            raise ArgumentTypeError(
                "a message is a dict whose 'role' is a string and whose 'content' is a string or "
                f"a list of parts, not {message!r:.80}"
            )
        if not isinstance(content, str):
            parts = [_read_part(part, pictures) for part in content]
            if pictures and not sees:
                raise ArgumentError("a message holds an image, but this model takes only text")
            content = parts if sees else "\n".join(part["text"] for part in parts)
        conversation.append({**fields, "content": content})
    return conversation, pictures


def _read_calls_and_reasoning(fields: dict[str, Any]) -> None:
    """Templates ask whether these keys are there, so empty ones go."""
    if calls := fields.pop("tool_calls", None):
        if fields.get("role") != "assistant" or not isinstance(calls, list | tuple):
            raise ArgumentError("tool_calls is a list in a message whose role is 'assistant'")
        fields["tool_calls"] = list(map(_read_call, calls))
    given = [fields.pop(name, None) for name in _REASONING_FIELDS]
    reasoning = next((each for each in given if each is not None), None)
    if not isinstance(reasoning, str | None):
        raise ArgumentTypeError(f"a message's reasoning is a string, not {reasoning!r:.80}")
    if reasoning is not None:
        fields |= dict.fromkeys(_REASONING_FIELDS, reasoning)
    if fields.get("content") is None and (calls or reasoning):
        fields["content"] = ""
    if not isinstance(call_id := fields.get("tool_call_id"), str | None):
        raise ArgumentTypeError(f"tool_call_id is a string, not {call_id!r:.80}")


def _read_call(call: Any) -> dict[str, Any]:
    """Its arguments stay as they came, be that an object or JSON text."""
    if isinstance(call, ToolCall):
        call = {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}
    match call:
        case {"function": {"name": str(name)} as function} if isinstance(
            call.get("id"), str | None
        ):
            check_tool_name(name)
        case _:
            raise ArgumentError(
                "a tool call is {'id': ..., 'type': 'function', 'function': {'name': ..., "
                f"'arguments': ...}}}}, not {call!r:.80}"
            )
    arguments = function.get("arguments") or {}
    try:
        value = json.loads(arguments if isinstance(arguments, str) else json.dumps(arguments))
    except (TypeError, ValueError, RecursionError) as error:
        raise ArgumentError(f"the arguments of a call of {name!r} are not JSON: {error}") from None
    if not isinstance(value, dict):
        raise ArgumentError(f"the arguments of a call of {name!r} are not an object: {value!r:.80}")
    arguments = arguments if isinstance(arguments, str) else value
    return {**call, "type": "function", "function": {**function, "arguments": arguments}}


def _read_part(part: object, pictures: list[object]) -> dict[str, str]:
    match part:
        case {"type": "text", "text": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "image_url", "image_url": {"detail": "low"}}:
            raise ArgumentError("image_url.detail 'low' is not supported; send a smaller image")
        case (
            {"type": "image_url", "image_url": {"url": source} | source}
            | {"type": "image", "image": source}
            | {"type": "image_pil", "image_pil": source}
        ):
            pictures.append(source)
            return {"type": "image"}
    raise ArgumentError(
        "a part of a message is {'type': 'text', 'text': ...} or "
        f"{{'type': 'image_url', 'image_url': {{'url': ...}}}}, not {part!r:.80}"
    )
