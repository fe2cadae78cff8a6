"""Turns a row of blocks or items into messages in OpenAI's chat form, which the engine takes."""

from dataclasses import dataclass, field
from typing import Annotated, TypeVar

from pydantic import BeforeValidator, Field

from braze.server import limits
from braze.server.encoding import Json
from braze.server.protocols.fields import Fields

T = TypeVar("T")


def _as_parts(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


Row = Annotated[list[T], Field(max_length=limits.MAX_MESSAGES, fail_fast=True)]
Parts = Annotated[Row[T], BeforeValidator(_as_parts)]  # A string stands for one part of text.


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str, detail: str = "auto") -> Json:
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}


class Function(Fields):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False

    def tool(self) -> Json:
        given = self.model_dump(include=set(Function.model_fields), exclude_defaults=True)
        return {"type": "function", "function": given}


def named_choice(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


@dataclass
class _Turn:
    role: str
    parts: list[Json] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    call_id: str | None = None

    def message(self) -> Json:
        message: Json = {"role": self.role, "content": self.parts}
        if all(part["type"] == "text" for part in self.parts):
            message["content"] = "\n".join(part["text"] for part in self.parts)
        if self.reasoning:
            message["reasoning"] = "\n".join(self.reasoning)
        if self.calls:
            message["tool_calls"] = self.calls
        if self.call_id is not None:
            message["tool_call_id"] = self.call_id
        return message


class Conversation:
    """What follows in one role joins one turn, since many templates need the roles to alternate."""

    def __init__(self) -> None:
        self._turns: list[_Turn] = []

    def say(self, role: str, parts: list[Json]) -> None:
        if parts:
            self._turn("system" if role == "developer" else role).parts += parts

    def reason(self, text: str) -> None:
        if text:
            self._turn("assistant").reasoning.append(text)

    def call(self, call_id: str, name: str, arguments: str) -> None:
        function = {"name": name, "arguments": arguments}
        call = {"id": call_id, "type": "function", "function": function}
        self._turn("assistant").calls.append(call)

    def give_result(self, call_id: str, parts: list[Json]) -> None:
        self._turns.append(_Turn("tool", parts, call_id=call_id))

    def messages(self) -> list[Json]:
        return [turn.message() for turn in self._turns]

    def _turn(self, role: str) -> _Turn:
        if not self._turns or self._turns[-1].role != role:
            self._turns.append(_Turn(role))
        return self._turns[-1]
