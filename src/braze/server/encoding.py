"""JSON and server-sent events in fragments, so that no answer is ever held whole."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]

# ASCII only, since some clients also split lines at U+2028 and the like.
encode = json.JSONEncoder(separators=(",", ":")).encode


@dataclass(frozen=True)
class Encoded:
    """A value that is JSON already."""

    fragments: Iterable[str]


def json_fragments(value: object) -> Iterator[str]:
    """`value` as JSON, in order. An iterator in it is an array, encoded an item at a time."""
    if isinstance(value, dict):
        yield "{"
        for index, (key, item) in enumerate(value.items()):
            yield f"{',' if index else ''}{encode(key)}:"
            yield from json_fragments(item)
        yield "}"
    elif isinstance(value, list | Iterator):
        yield "["
        for index, item in enumerate(value):
            if index:
                yield ","
            yield from json_fragments(item) if isinstance(value, list) else (encode(item),)
        yield "]"
    elif isinstance(value, Encoded):
        yield from value.fragments
    else:
        yield encode(value)


def string_fragments(pieces: Iterable[str]) -> Iterator[str]:
    """The JSON of the string that `pieces` join to."""
    yield '"'
    for piece in pieces:
        yield encode(piece)[1:-1]
    yield '"'


def server_sent(value: Json, event: str = "") -> Iterator[str]:
    yield f"event: {event}\ndata: " if event else "data: "
    yield from json_fragments(value)
    yield "\n\n"
