"""Writes a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable

from braze.errors import ArgumentError
from braze.llm.text.replies.formats import ID
from braze.llm.text.replies.markers import SYMBOL, Markers

ANY_TEXT = "/(?s:.*)/"
_SPACE = r"/[ \t\r\n]{0,20}/"  # With no bound, a small model writes it for ever.
_PLACES = re.compile(f"( |{ID})")
_MAX_CHARACTERS = 1 << 23


class Lark:
    """Methods return expressions. Equal rules and terminals are written once.

    llguidance's lexer is greedy and never goes back, so each run of fixed text is one terminal.
    """

    def __init__(self, markers: Markers) -> None:
        self.markers = markers
        self._names: dict[str, str] = {}
        self._lines: list[str] = []
        self._count = self._size = 0

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines, ""])

    def new_name(self, prefix: str = "r") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def define(self, name: str, body: str) -> None:
        self._size += len(body)
        if self._size > _MAX_CHARACTERS:
            raise ArgumentError(f"the tools' grammar is over {_MAX_CHARACTERS:,} characters long")
        self._lines.append(f"{name}: {body}")

    def rule(self, body: str, prefix: str = "r", options: str = "") -> str:
        key = f"{prefix}{options}{body}"
        if key not in self._names:
            self._names[key] = self.new_name(prefix)
            self.define(self._names[key] + options, body)
        return self._names[key]

    def terminal(self, body: str) -> str:
        return self.rule(body, "T")

    def fixed(self, pattern: str) -> str:
        """One of the formats' patterns, or the part before or after its NAME."""
        places = {" ": _SPACE, ID: f"/[A-Za-z0-9]{{{len(ID)}}}/"}
        items = []
        for run in filter(None, SYMBOL.split(self.markers.pattern(pattern))):
            if run in self.markers.ids:
                items.append(tokens([self.markers.ids[run]]))
            else:
                pieces = filter(None, _PLACES.split(run))
                items.append(self.terminal(" ".join(places.get(p) or literal(p) for p in pieces)))
        return " ".join(items)

    def token(self, marker: str) -> int | None:
        return self.markers.tokens.ids.get(marker)

    def up_to(self, close: str, text: str = ANY_TEXT, padding: str = "") -> str:
        """The terminal `text` with no `close` in it, then `padding` and `close`."""
        if (token := self.token(close)) is not None:
            return f"{self.terminal(f'({text}) {literal(padding)}')} {tokens([token])}"
        if text == ANY_TEXT:
            return self.rule(f"{text} {literal(close)}", options="[lazy]")
        return self.terminal(f"(({text}) & {without([close])}) {literal(padding + close)}")


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")  # Lark takes no raw DEL.


def tokens(ids: Iterable[int]) -> str:
    return f"<[{','.join(map(str, sorted(ids)))}]>"


def either(choices: Iterable[str]) -> str:
    return "(" + " | ".join(each or '""' for each in dict.fromkeys(choices)) + ")"


def without(texts: Iterable[str]) -> str:
    """For a terminal: anything that holds none of `texts`."""
    return f"~({ANY_TEXT} {either(map(literal, texts))} {ANY_TEXT})"
