"""Checks a conversation, and brings it into the form that chat templates expect."""

from collections.abc import Mapping, Sequence
from typing import Any

from braze.errors import ArgumentError, ArgumentTypeError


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
        fields = message if isinstance(message, Mapping) else {}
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
