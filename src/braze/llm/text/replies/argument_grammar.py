"""A tool's schema as rules, in the syntax that the model writes arguments in."""

import json
import re
from dataclasses import replace
from typing import Any

from braze.llm.sampling.schema import Schema
from braze.llm.text.replies.formats import GEMMA_QUOTE, JSON, NAME, Syntax
from braze.llm.text.replies.lark import ANY_TEXT, Lark, either, literal
from braze.llm.text.replies.tool_schema import ToolSchema

_BITS = 64  # in the parameter of a rule, which records the keys that have been written
_PYTHON_DICT = replace(JSON, values="python", key=f"{NAME}: ")
_WORD = r"""[^<>=:,(){}\[\]"'\\\x00-\x20]+"""
_BARE_KEY = f"{_WORD}( {_WORD})*"
_JSON_KEY = r'/[^"\\\x00-\x1f]+/'
_PYTHON_STRING = (
    r"""/"([^"\\]|\\[^xuUN0-9\n]|\\u[0-9a-fA-F]{4})*"/ | """
    r"""/'([^'\\]|\\[^xuUN0-9\n]|\\u[0-9a-fA-F]{4})*'/"""
)
_STRING_KEYWORDS = ("minLength", "maxLength", "pattern", "format")
_COUNTING_KEYWORDS = ("patternProperties", "minProperties", "maxProperties")
_WORDS = {True: ("true", "True"), False: ("false", "False"), None: ("null", "None")}
_DATE = r"[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}


class ArgumentGrammar:
    """Arguments come in any order, and only those that the schema lists unless it invites more.

    Values that are written as JSON are left to llguidance's own compiler.
    """

    def __init__(self, lark: Lark, syntax: Syntax, schema: ToolSchema) -> None:
        self._lark, self._syntax, self._schema = lark, syntax, schema
        self._values: dict[str, str] = {}

    def arguments(self) -> str:
        objects = self._closed()["anyOf"]
        is_intricate = any(key in each for each in objects for key in (*_COUNTING_KEYWORDS, "enum"))
        is_intricate |= any(len(each.get("required", ())) > _BITS for each in objects)
        if self._syntax is JSON and is_intricate:
            return self._as_json(self._closed())
        try:
            found = [self._object(each, self._syntax) for each in objects]
        except RecursionError:
            raise self._schema.error("its '$ref's are nested too deeply") from None
        return either(filter(None, found))

    def whole_call(self, name: str) -> str:
        """Llama's, as one JSON schema. Its arguments come in the schema's order."""
        members = {"name": {"const": name}, "parameters": self._closed()}
        closed = {"required": list(members), "additionalProperties": False}
        return self._as_json({"type": "object", "properties": members, **closed})

    def _closed(self) -> Schema:
        """The arguments' schema, where even an empty list of `properties` is taken to be whole."""
        objects = []
        for each in self._schema.objects:
            if "properties" in each and "additionalProperties" not in each:
                listed = each["properties"] | dict.fromkeys(
                    (name for name in each.get("required", ()) if name not in each["properties"]),
                    True,
                )
                each = each | {"properties": listed, "additionalProperties": False}  # noqa: PLW2901
            objects.append(each)
        return {"anyOf": objects}

    def _as_json(self, node: Any) -> str:
        return self._lark.rule(f"%json {self._schema.as_json(node)}")

    def _object(self, node: Schema, syntax: Syntax) -> str | None:
        """None if no object fits."""
        lark = self._lark
        for keyword in _COUNTING_KEYWORDS:
            if node.get(keyword):
                raise self._schema.error(f"{keyword!r} is not supported in this model's format")
        declared, required = node.get("properties", {}), dict.fromkeys(node.get("required", ()))
        if len(required) > _BITS:
            raise self._schema.error(f"'required' names more than {_BITS} keys")
        others = node.get("additionalProperties", True)
        nodes = {name: declared.get(name, others) for name in required} | declared
        values = {name: self._member(each, syntax) for name, each in nodes.items()}
        if not all(values[name] for name in required):
            return None
        keys = {name: self._key(name, syntax) for name in nodes}
        before, after = map(lark.fixed, syntax.key.split(NAME))
        members = [f"{before} {keys[name]} {after} {v}" for name, v in values.items() if v]
        repeated = members[_BITS:]
        if ("additionalProperties" in node or not declared) and (
            value := self._member(others, syntax)
        ):
            free = {JSON: _JSON_KEY, _PYTHON_DICT: _PYTHON_STRING}.get(syntax, f"/{_BARE_KEY}/")
            key = f"({free}) & ~{either(keys.values())}" if keys else free
            if syntax is _PYTHON_DICT and keys:
                key += r" & /[^\\]*/"  # An escape could spell a listed key.
            repeated.append(f"{before} {lark.terminal(key)} {after} {value}")
        inside = self._in_any_order(members[:_BITS], len(required), repeated, syntax)
        return lark.rule(f"{lark.fixed(syntax.open)} {inside} {lark.fixed(syntax.close)}")

    def _in_any_order(
        self, once: list[str], needed: int, repeated: list[str], syntax: Syntax
    ) -> str:
        """The first `needed` of `once` must come."""
        if not once and not repeated:
            return '""'
        lark = self._lark
        member, rest = lark.new_name(), lark.new_name()
        choices = [f"{m} {rest}::set_bit({n}) %if bit_clear({n})" for n, m in enumerate(once)]
        lark.define(f"{member}::_", " | ".join(choices + [f"{m} {rest}::_" for m in repeated]))
        more = f"{lark.fixed(syntax.comma)} {member}::_"
        more += "" if repeated else f" %if not(is_ones([0:{len(once)}]))"
        end = f'"" %if is_ones([0:{needed}])' if needed else '""'
        lark.define(f"{rest}::_", f"{end} | {more}")
        first = lark.rule(f"{member}::0")
        return first if needed else f"{first}?"

    def _key(self, name: str, syntax: Syntax) -> str:
        if syntax is JSON:
            return literal(json.dumps(name, ensure_ascii=False)[1:-1])
        if syntax is _PYTHON_DICT:
            return _python_strings(name)
        if not re.fullmatch(_BARE_KEY, name):
            raise self._schema.error(f"this model's format cannot spell the key {name!r:.80}")
        return literal(name)

    def _member(self, node: Any, syntax: Syntax) -> str | None:
        if syntax is JSON:
            return None if node is False else self._as_json(node)
        return self._raw(node) if syntax.values == "raw" else self._value(node)

    def _raw(self, node: Any) -> str | None:
        lark, syntax = self._lark, self._syntax
        branches = self._schema.branches(node)
        texts = [self._text(each) for each in branches if each["type"] == "string"]
        if ANY_TEXT in texts:  # The other types' texts are among these.
            choices = [lark.up_to(syntax.value_close)]
        else:
            plain = [each for each in branches if each["type"] in ("boolean", "null")]
            texts += [self._words(each) for each in plain]
            choices = [lark.up_to(syntax.value_close, t, syntax.padding) for t in texts if t]
            if rest := [
                each for each in branches if each["type"] != "string" and each not in plain
            ]:
                choices.append(
                    f"{self._as_json({'anyOf': rest})} {lark.fixed(f' {syntax.value_close}')}"
                )
        padding = literal(syntax.padding) if syntax.padding else ""
        return lark.rule(f"{padding} {either(choices)}") if choices else None

    def _value(self, node: Any) -> str | None:
        """In Python's syntax or Gemma's."""
        key = json.dumps(node)
        if key not in self._values:
            if not (branches := self._schema.branches(node)):
                return None
            self._values[key] = self._lark.new_name()  # A value may hold another of its kind.
            choices = [choice for each in branches for choice in self._choices(each) if choice]
            if not choices:
                raise self._schema.error(f"no value fits {key:.80}")
            self._lark.define(self._values[key], either(choices))
        return self._values[key]

    def _choices(self, node: Schema) -> list[str | None]:
        lark, kind, is_gemma = self._lark, node["type"], self._syntax.values == "gemma"
        if kind in ("boolean", "null"):
            return [(words := self._words(node)) and lark.terminal(words)]
        if kind == "string" and is_gemma:
            text = self._text(node)
            return [text and f"{lark.fixed(GEMMA_QUOTE)} {lark.up_to(GEMMA_QUOTE, text)}"]
        if "enum" in node:
            values = self._enumerated(node)
            if kind == "string":
                return [lark.terminal(either(map(_python_strings, values)))] if values else []
            if kind in ("array", "object") or not values:
                return [self._value(_spelled_out(value)) for value in values]
        if kind == "string" and not any(keyword in node for keyword in _STRING_KEYWORDS):
            return [lark.terminal(_PYTHON_STRING)]
        if kind == "object":
            return [self._object(node, self._syntax if is_gemma else _PYTHON_DICT)]
        return [self._array(node) if kind == "array" else self._as_json(node)]

    def _array(self, node: Schema) -> str | None:
        """A tuple's items all come."""
        lark, prefix, items = self._lark, node.get("prefixItems", []), node.get("items", True)
        if isinstance(items, list):
            prefix, items = items, node.get("additionalItems", True)
        least, most = node.get("minItems", 0), node.get("maxItems")
        firsts, item = [self._value(each) for each in prefix[:most]], self._value(items)
        if item is None:
            most = len(firsts)
        if not all(firsts) or (most is not None and least > most):
            return None
        comma, is_optional = lark.fixed(","), not firsts and not least
        if not firsts and most != 0:
            firsts = [item]
        inside = f" {comma} ".join(map(str, firsts))
        if most is None or most > len(firsts):
            limit = "" if most is None else most - len(firsts)
            inside += f" ({comma} {item}){{{max(least - len(firsts), 0)},{limit}}}"
        inside = f"({inside})?" if is_optional and inside else inside
        return lark.rule(f"{lark.fixed('[')} {inside} {lark.fixed(']')}")

    def _enumerated(self, node: Schema) -> list[Any]:
        """The values of `enum` that the branch's other keywords allow."""
        rest = {key: value for key, value in node.items() if key != "enum"}
        if rest == {"type": "string"}:
            return [value for value in node["enum"] if isinstance(value, str)]
        return [value for value in node["enum"] if self._schema.admits(rest, value)]

    def _words(self, node: Schema) -> str:
        values = [None] if node["type"] == "null" else [True, False]
        values = self._enumerated(node) if "enum" in node else values
        return " | ".join(literal(word) for value in values for word in _WORDS[value])

    def _text(self, node: Schema) -> str:
        """A terminal for a string with no quotes or escapes; "" if none fits."""
        from llguidance import regex_to_lark

        if "enum" in node:
            return " | ".join(map(literal, self._enumerated(node)))
        parts = []
        if node.get("minLength") or "maxLength" in node:
            parts.append(f"/(?s:.{{{node.get('minLength', 0)},{node.get('maxLength', '')}}})/")
        if node.get("format") in _FORMATS:
            parts.append(f"/{_FORMATS[node['format']]}/")
        if pattern := node.get("pattern"):
            before = "" if pattern.startswith("^") else f"{ANY_TEXT} "
            after = "" if re.search(r"(?<!\\)\$$", pattern) else f" {ANY_TEXT}"
            parts.append(f"({before}/{regex_to_lark(pattern, 'dw')}/{after})")
        return " & ".join(parts) or ANY_TEXT


def _python_strings(text: str) -> str:
    double = json.dumps(text, ensure_ascii=False)
    single = [f"'{text}'"] if double[1:-1] == text and "'" not in text else []
    return either(map(literal, [double, *single]))


def _spelled_out(value: object) -> Schema:
    """A schema for `value` alone, with `const` only for its strings, numbers and words."""
    if isinstance(value, dict):
        members = {key: _spelled_out(each) for key, each in value.items()}
        closed = {"required": list(value), "additionalProperties": False}
        return {"type": "object", "properties": members, **closed}
    if isinstance(value, list):
        return {"type": "array", "prefixItems": list(map(_spelled_out, value)), "items": False}
    return {"const": value}
