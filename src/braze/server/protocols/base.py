"""What a wire format must do: parse a request into ours, and render our events."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

from braze.llm import SamplingParams
from braze.server.errors import ApiError
from braze.server.events import Event

Json = dict[str, Any]

# ASCII only, since some clients also split lines at U+2028 and the like.
_encode = json.JSONEncoder(separators=(",", ":")).encode


@dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    """A request in no wire format. It has either `messages` or `prompts`."""

    model: str | None
    params: SamplingParams
    needed_tokens: int  # The context must have room for this many after each prompt.
    stream: bool
    cache_salt: str
    messages: list[Json] | None = None  # for `LLM.prepare_chat`
    prompts: list[object] = field(default_factory=list)  # each for `LLM.prepare_prompt`

    def has_images(self) -> bool:
        contents = (message["content"] for message in self.messages or ())
        parts = (part for content in contents if isinstance(content, list) for part in content)
        return any(isinstance(part, dict) and part.get("type") != "text" for part in parts)


class Protocol(ABC):
    """An instance serves one request: `parse`, then either `render` or the `stream_` methods.

    Those yield ASCII fragments, and do the work for each only when it is asked for, so that no
    answer is ever held whole. An instance keeps nothing large of the request.
    """

    path: ClassVar[str]

    def __init__(self, model: str) -> None:
        self.model = model  # for a request that names none

    @abstractmethod
    def parse(self, fields: Json) -> GenerationRequest:
        """Raises an `ApiError` or a `BrazeError` for whatever it cannot honour."""

    @abstractmethod
    def render(self, events: list[Event]) -> Iterator[str]:
        """The JSON body of an answer that is not streamed, from all of its events."""

    @abstractmethod
    def stream_start(self, choices: int) -> Iterator[str]: ...

    @abstractmethod
    def stream_event(self, event: Event) -> Iterator[str]: ...

    @abstractmethod
    def stream_end(self, error: ApiError | None) -> Iterator[str]:
        """The status has been sent by now, so an `error` must be told in the stream."""


def json_fragments(value: object) -> Iterator[str]:
    """`value` as JSON, in order. An iterator in it is an array, encoded an item at a time."""
    if isinstance(value, dict):
        yield "{"
        for index, (key, item) in enumerate(value.items()):
            yield f"{',' if index else ''}{_encode(key)}:"
            yield from json_fragments(item)
        yield "}"
    elif isinstance(value, list | Iterator):
        yield "["
        for index, item in enumerate(value):
            if index:
                yield ","
            yield from json_fragments(item) if isinstance(value, list) else (_encode(item),)
        yield "]"
    else:
        yield _encode(value)
