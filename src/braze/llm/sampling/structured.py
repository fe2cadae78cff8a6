"""The form that an answer must take, and that form as a grammar of llguidance's."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from braze.errors import ArgumentError, ArgumentTypeError
from braze.llm.sampling import schema
from braze.llm.sampling.keywords import check_keywords

_KINDS = ("json", "json_object", "regex", "choice", "grammar")
_INLINE_SCHEMA = re.compile(r"%json\s*(?=\{)")
_MAX_GBNF_CHARACTERS = 1 << 17  # Its converter is written in Python.


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """Exactly one of the first five. Names are vLLM's; docs/structured-output.md describes each.

    `source` is the grammar for llguidance. It is fixed here, whatever becomes of the arguments.
    """

    json: Any = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None
    disable_fallback: bool = False  # No effect: there is no other backend to fall back on.
    source: str = field(init=False, repr=False)

    def __new__(cls, **values: object) -> Self:
        check_keywords(cls, values)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for name in ("regex", "grammar", "whitespace_pattern"):
            if getattr(self, name) is not None:
                _check_text(name, getattr(self, name))
        for name in ("json_object", "disable_any_whitespace", "disable_additional_properties"):
            if not isinstance(value := getattr(self, name), bool | None):
                raise ArgumentTypeError(f"{name} must be True or False, not {value!r:.80}")
        given = [name for name in _KINDS if getattr(self, name) is not None]
        given = [name for name in given if name != "json_object" or self.json_object]
        if len(given) != 1:
            raise ArgumentError(
                f"structured outputs need exactly one of {', '.join(_KINDS)}, "
                f"but have {' and '.join(given) or 'none'}"
            )
        object.__setattr__(self, "source", self._source())

    def _source(self) -> str:
        if self.regex is not None:
            from llguidance import regex_to_lark

            # Or `\d` would match the digits of every script, which `int` alone can read.
            return f"start: /{regex_to_lark(self.regex, 'd')}/" if self.regex else 'start: ""'
        if self.choice is not None:
            return _one_of(self.choice)
        if self.grammar is not None:
            return _lark(self.grammar)
        whitespace = "" if self.disable_any_whitespace else schema.WHITESPACE
        enforced = schema.enforceable(
            {"type": "object"} if self.json_object else _read_schema(self.json),
            "the JSON schema",
            whitespace=whitespace if self.whitespace_pattern is None else self.whitespace_pattern,
            closed=self.disable_additional_properties,
        )
        return json.dumps({"grammars": [{"json_schema": enforced}]})


def _check_text(name: str, text: object, limit: int = schema.MAX_CHARACTERS) -> None:
    if not isinstance(text, str):
        raise ArgumentTypeError(f"{name} must be a string, not {text!r:.80}")
    if len(text) > limit:
        raise ArgumentError(f"{name} has {len(text):,} characters, and the limit is {limit:,}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ArgumentError(f"{name} is not valid Unicode: {error.reason}") from None


def _read_schema(given: Any) -> object:
    """JSON text, a pydantic model or `TypeAdapter`, or the schema itself."""
    if isinstance(given, str):
        _check_text("the JSON schema", given)
        try:
            return json.loads(given.removeprefix("\ufeff"))
        except (ValueError, RecursionError) as error:
            raise ArgumentError(f"the JSON schema is not valid JSON: {error}") from None
    for method in ("model_json_schema", "json_schema"):
        if hasattr(given, method):
            return getattr(given, method)()
    return given


def _one_of(choice: object) -> str:
    if isinstance(choice, str) or not isinstance(choice, Iterable):
        raise ArgumentTypeError(f"choice must be a list of strings, not {choice!r:.80}")
    texts = list(choice)
    if not texts:
        raise ArgumentError("choice must hold a string")
    for text in texts:
        if not isinstance(text, str):
            raise ArgumentTypeError(f"each of choice must be a string, not {text!r:.80}")
    _check_text("choice", "|".join(texts))
    # One terminal, since a rule may have only 2,000 alternatives. Lark takes no raw DEL.
    literals = (json.dumps(each, ensure_ascii=False).replace("\x7f", r"\u007f") for each in texts)
    return f"start: CHOICE\nCHOICE: {' | '.join(literals)}"


def _lark(grammar: str) -> str:
    """Lark as it is, or GBNF converted."""
    from llguidance.gbnf_to_lark import gbnf_to_lark

    grammar = grammar.removeprefix("\ufeff")
    if re.search(r"(?m)^[ \t]*root\s*::=", grammar):
        _check_text("a GBNF grammar", grammar, _MAX_GBNF_CHARACTERS)
        try:
            return gbnf_to_lark(grammar)
        except Exception as error:  # The converter raises nothing narrower.
            raise ArgumentError(f"grammar is not valid GBNF: {error!s:.300}") from None
    end, decoder = 0, json.JSONDecoder()
    while inline := _INLINE_SCHEMA.search(grammar, end):
        try:
            inline_schema, end = decoder.raw_decode(grammar, inline.end())
        except (ValueError, RecursionError) as error:
            raise ArgumentError(f"%json in the grammar is not valid JSON: {error}") from None
        schema.check_size(inline_schema, "%json in the grammar")
    return grammar + "\n" if not grammar.lstrip().startswith("{") else f"//\n{grammar}"
