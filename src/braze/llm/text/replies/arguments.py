"""Translates a call's arguments to JSON while the model writes them."""

import json
from collections.abc import Callable
from contextlib import suppress

from braze.llm.text.replies.formats import GEMMA_QUOTE, NAME, Syntax
from braze.llm.text.replies.markers import WHITESPACE, Markers
from braze.llm.text.replies.scanner import Scanner, Waits
from braze.llm.text.replies.tool_schema import ToolSchema

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_WORD_ENDS = (*",)]}", *WHITESPACE)


class ArgumentReader:
    """The grammar has made the arguments well formed, but they may be cut off anywhere.

    What was written up to there is then the beginning of their JSON.
    """

    def __init__(self, scanner: Scanner, markers: Markers, write: Callable[[str], None]) -> None:
        self._scanner, self._markers, self._write = scanner, markers, write

    def read(self, syntax: Syntax, schema: ToolSchema) -> Waits[bool]:
        """Returns whether they were whole."""
        if syntax.values == "raw":
            return (yield from self._tagged(syntax, schema))
        return (yield from self._bracketed(syntax))

    def _bracketed(self, syntax: Syntax) -> Waits[bool]:
        scanner, is_gemma = self._scanner, syntax.values == "gemma"
        quotes = (self._markers.exact(GEMMA_QUOTE),) if is_gemma else ('"', "'")
        brackets: list[str] = []
        previous = ""
        while ahead := (yield from scanner.skip_any()):
            if ahead in "({[":
                scanner.skip()
                brackets.append(ahead)
                self._write("[" if ahead == "[" else "{")
            elif not brackets:
                break
            elif ahead in ")}]":
                scanner.skip()
                self._write("]" if brackets.pop() == "[" else "}")
                if not brackets:
                    return True
            elif ahead in ",:=":
                scanner.skip()
                self._write(", " if ahead == "," else ": ")
            elif quote := (yield from self._opening(quotes)):
                yield from self._string((quote,), escapes=not is_gemma)
            elif previous in "({," and brackets[-1] != "[":
                yield from self._key(":" if is_gemma else "=")
                ahead = ":"
            else:
                pieces: list[str] = []
                yield from scanner.until(_WORD_ENDS, pieces.append)
                self._write(_PYTHON_WORDS.get(word := "".join(pieces), word))
            previous = ahead
        return False

    def _tagged(self, syntax: Syntax, schema: ToolSchema) -> Waits[bool]:
        scanner, markers = self._scanner, self._markers
        before, after = markers.pattern(syntax.key).split(NAME)
        key_close, _, value_open = after.partition(" ")
        close = markers.exact(syntax.value_close)
        closes = tuple(dict.fromkeys((syntax.padding + close, close)))
        self._write("{")
        comma = ""
        while (yield from scanner.accept(before)):
            self._write(comma)
            if (key := (yield from self._key(key_close))) is None:
                return False
            if value_open:
                yield from scanner.accept(f" {value_open}", or_cut=True)
            if syntax.padding and (yield from scanner.peek()) == syntax.padding:
                scanner.skip()
            if not (yield from self._raw_value(closes, schema, key)):
                return False
            comma = ", "
        if (yield from scanner.accept(before, or_cut=True)):  # More may have been meant to follow.
            return False
        self._write("}")
        return True

    def _raw_value(self, closes: tuple[str, ...], schema: ToolSchema, key: str) -> Waits[bool]:
        """Only the schema tells the string "1" from the number."""
        types = schema.types_of(key)
        if types == {"string"}:
            return (yield from self._string(closes))
        pieces: list[str] = []
        is_whole = bool((yield from self._scanner.through(closes, pieces.append)))
        text = "".join(pieces)
        before, bracket, after = text.rpartition("<")
        ends_in_tag = not is_whole and bracket and closes[-1].startswith(bracket + after)
        literal = (before if ends_in_tag else text).strip()
        literal = _PYTHON_WORDS.get(literal, literal)
        if "string" in types:
            is_literal = False
            with suppress(ValueError, RecursionError):
                value = json.loads(literal)
                is_literal = not isinstance(value, str) and schema.admits_at(key, value)
            literal = literal if is_literal else f'"{_escaped(text)}' + '"' * is_whole
        self._write(literal)
        return is_whole

    def _key(self, close: str) -> Waits[str | None]:
        """One that has no quotes, and its colon. None if it is cut off."""
        pieces: list[str] = []
        is_whole = bool((yield from self._scanner.through((close,), pieces.append)))
        key = "".join(pieces).strip(WHITESPACE)
        self._write(f'"{_escaped(key)}' + '": ' * is_whole)
        return key if is_whole else None

    def _opening(self, quotes: tuple[str, ...]) -> Waits[str]:
        for quote in quotes:
            if (yield from self._scanner.accept(quote)):
                return quote
        return ""

    def _string(self, closes: tuple[str, ...], *, escapes: bool = False) -> Waits[bool]:
        scanner, stops = self._scanner, (*closes, "\\") if escapes else closes
        self._write('"')
        while (stop := (yield from scanner.through(stops, self._write_escaped))) == "\\":
            escaped = yield from scanner.peek()
            scanner.skip()
            if escaped in '"\\/bfnrtu':
                self._write(f"\\{escaped}")
            else:  # To Python, a backslash before any other character is a backslash.
                self._write_escaped(escaped if escaped == "'" else f"\\{escaped}")
        self._write('"' if stop else "")
        return bool(stop)

    def _write_escaped(self, text: str) -> None:
        self._write(_escaped(text))


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
