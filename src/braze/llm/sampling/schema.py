"""Makes a JSON Schema into one that llguidance enforces in full, or says why it cannot.

llguidance refuses most of what it lacks, but not all: it passes over the keywords of other drafts,
rounds large integers, and lets a key repeat. It also has no bound on its stack or on `maxItems`.
"""

import json
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any
from urllib.parse import unquote

from braze.errors import ArgumentError, ArgumentTypeError

WHITESPACE = r" |\r?\n[ \t]{0,40}"
"""What may stand between two JSON tokens. With no bound, a small model writes it for ever."""

MAX_CHARACTERS = 1 << 20
_MAX_VALUES = 100_000
_MAX_DEPTH = 100
_MAX_PROPERTIES = 2_000  # of one object
_MAX_OPTIONAL = 400  # Each takes four of the 2,000 items that llguidance's parser allows at once.
_MAX_DISTINCT = {"$ref": 1_000, "pattern": 1_000, "patternProperties": 100}
_MAX_ITEMS = 100_000  # llguidance writes out a rule for each item up to `maxItems`.
_LARGEST = 2**53 - 1  # It reads numbers as doubles,
_WIDEST = 2**63 - 1  # and then the bounds of an integer as int64.

_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties")
_COMBINERS = ("allOf", "anyOf", "oneOf")
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
# keyword: the values with which it constrains nothing
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("not", "if", "contains", "$dynamicRef", "$recursiveRef", "x-guidance"), ()),
    **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), ({},)),
    **dict.fromkeys(("unevaluatedItems", "unevaluatedProperties"), (True, {})),
    **dict.fromkeys(("divisibleBy", "disallow", "extends"), ()),
    "propertyNames": (True, {}, {"type": "string"}),
    "uniqueItems": (False,),
}
# Annotations that llguidance refuses, and keywords that act only beside an unsupported one.
_INERT = (
    *("$schema", "$vocabulary", "$dynamicAnchor", "$recursiveAnchor", "deprecated"),
    *("contentSchema", "then", "else", "minContains", "maxContains"),
)
_CONSTRAINTS = (
    *_SCHEMAS,
    *_COMBINERS,
    *_BOUNDS,
    *("properties", "patternProperties", "required", "minProperties", "maxProperties"),
    *("minItems", "maxItems", "uniqueItems", "minLength", "maxLength", "pattern", "multipleOf"),
    *("type", "enum", "const"),
)
_SPELLINGS = {keyword.lower(): keyword for keyword in _CONSTRAINTS}

_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_YEAR = r"([1-9]\d\d\d|\d[1-9]\d\d|\d\d[1-9]\d|\d\d\d[1-9])"
_DATE = rf"({_YEAR}-(([1-9]\d|0[013-9])-\d\d|02-([01]\d|2[0-8]))|{_LEAP_YEAR}-02-29)"
_TIME = r"\d\d:\d\d:[0-5]"
# llguidance's own formats allow the year 0, 29 February in any year, and a 60th second.
_FORMAT_PATTERNS = {"date": f"^{_DATE}", "time": f"^{_TIME}", "date-time": f"^{_DATE}.{_TIME}"}
FORMATS = (*_FORMAT_PATTERNS, "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_INTEGER_FORMATS = {
    **{f"int{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (0, 2**bits - 1) for bits in (8, 16, 32, 64)},
}

Schema = dict[str, Any]


def enforceable(
    schema: object, name: str, *, whitespace: str = WHITESPACE, closed: bool = False
) -> Schema:
    """A copy for llguidance. Whatever that lets a model write is valid under `schema`.

    Errors call it `name`. `closed` allows no other keys in an object that lists its `properties`.
    """
    if not isinstance(schema, dict | bool):
        raise ArgumentTypeError(f"{name} must be a JSON object, not {schema!r:.80}")
    check_size(schema, name)
    try:
        text = json.dumps(schema, ensure_ascii=False, allow_nan=False)
        text.encode()
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"{name} is not valid JSON: {error}") from None
    root = json.loads(text) if isinstance(schema, dict) else {"allOf": [schema]}
    has_ids, compile_error = '"$id"' in text, cache(_compile_error)
    for path, node in list(subschemas(root)):
        problems = [*_unenforceable(node), *_uncompilable(node, compile_error)]
        if isinstance(node.get("$ref"), str) and not has_ids and _dangles(root, node["$ref"]):
            problems.append(("$ref", f"is {node['$ref']!r:.80}, which is not within the schema"))
        if problems:
            keyword, reason = problems[0]
            raise ArgumentError(f"{name} cannot be enforced: {keyword!r} at {path} {reason}")
        _rewrite(node, closed)
        if isinstance(node.get("oneOf"), list) and not has_ids:
            _relax_tagged_union(root, node)
    options: dict[str, object] = {"whitespace_flexible": False}
    if whitespace:
        options["whitespace_pattern"] = whitespace
    # Behind a \u escape, a listed key could come again with another type. And a model that
    # begins one for a letter would be steered into a control character.
    if r"\u00" not in text:
        options["json_allowed_escapes"] = 'nrbtf\\"'
    return root | {"x-guidance": options}


def check_size(schema: object, name: str) -> None:
    """Refuse what would take llguidance too long, or more memory or stack than there is.

    Every object counts, since a reference can make a schema of any.
    """
    values = characters = items = 0
    distinct: dict[str, set[str]] = {keyword: set() for keyword in _MAX_DISTINCT}
    pending: list[tuple[Any, int]] = [(schema, 1)]

    def limit(count: float, most: int, what: str) -> None:
        if count > most:
            raise ArgumentError(f"{name} is too large: the limit is {most:,} {what}")

    while pending:
        value, depth = pending.pop()
        if isinstance(value, str):
            limit(characters := characters + len(value), MAX_CHARACTERS, "characters")
        if not isinstance(value, dict | list | tuple):
            continue
        limit(depth, _MAX_DEPTH, "levels of nesting")
        limit(values := values + len(value), _MAX_VALUES, "values")
        pending += ((each, depth + 1) for each in value)
        if not isinstance(value, dict):
            continue
        pending += ((each, depth + 1) for each in value.values())
        for keyword in ("properties", "required"):
            if isinstance(value.get(keyword), dict | list | tuple):
                limit(len(value[keyword]), _MAX_PROPERTIES, f"names in one {keyword!r}")
        items += max(_count(value, "minItems"), _count(value, "maxItems"))
        limit(items, _MAX_ITEMS, "for all 'minItems' and 'maxItems' together")
        for keyword, seen in distinct.items():
            if isinstance(found := value.get(keyword), str | dict):
                seen.update([found] if isinstance(found, str) else found)
                limit(len(seen), _MAX_DISTINCT[keyword], f"different values of {keyword!r}")


def _count(node: Schema, keyword: str) -> int:
    value = node.get(keyword)
    return max(value, 0) if isinstance(value, int) else 0


def subschemas(root: Schema) -> Iterator[tuple[str, Schema]]:
    """Each schema within `root` or that it refers to, once, with its JSON pointer."""
    pending: list[tuple[str, object]] = [("#", root)]
    seen: set[int] = set()
    while pending:
        path, node = pending.pop()
        if isinstance(node, list):
            pending += ((f"{path}/{index}", each) for index, each in enumerate(node))
        if not isinstance(node, dict) or id(node) in seen:
            continue
        seen.add(id(node))
        yield path, node
        path = path if len(path) < 300 else f"...{path[-200:]}"
        pending += ((f"{path}/{key}", node[key]) for key in (*_SCHEMAS, *_COMBINERS) if key in node)
        for keyword in _SCHEMA_MAPS:
            if isinstance(members := node.get(keyword), dict):
                pending += ((f"{path}/{keyword}/{key}", each) for key, each in members.items())
        if isinstance(reference := node.get("$ref"), str) and reference.startswith("#/"):
            pending.append((reference, resolve(root, reference)))


def resolve(node: Any, pointer: str) -> object:
    """None if it leads nowhere."""
    try:
        for part in unquote(pointer).split("/")[1:]:
            key = part.replace("~1", "/").replace("~0", "~")
            node = node[int(key) if isinstance(node, list) else key]
    except (LookupError, TypeError, ValueError):
        return None
    return node


def _dangles(root: Schema, reference: str) -> bool:
    is_pointer = reference.startswith("#/")
    return resolve(root, reference) is None if is_pointer else not reference.startswith("#")


def _uncompilable(node: Schema, error: Callable[[str], str]) -> Iterator[tuple[str, str]]:
    """Regexes are compiled alone first, since llguidance's errors do not say where they are."""
    for keyword, kind in (("pattern", "string"), ("patternProperties", "object")):
        if keyword in node:
            value = node[keyword]
            alone = dict.fromkeys(value, True) if isinstance(value, dict) else value
            if reason := error(json.dumps({"type": kind, keyword: alone})):
                yield keyword, f"does not compile: {reason}"


def _compile_error(schema: str) -> str:
    from llguidance import LLMatcher

    error = LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(schema))
    return " ".join(error.split())[:300]


def _unenforceable(node: Schema) -> Iterator[tuple[str, str]]:
    """Each keyword of `node` that llguidance would refuse or get wrong, with the reason."""
    for keyword, value in node.items():
        meant = _SPELLINGS.get(keyword.replace("_", "").lower(), keyword)
        if meant != keyword:
            yield keyword, f"is not a keyword; {meant!r} is"
        elif keyword in _UNSUPPORTED and value not in _UNSUPPORTED[keyword]:
            yield keyword, "is not supported"
        elif keyword in _BOUNDS and _is_number(value) and value * -_BOUNDS[keyword] > _LARGEST:
            yield keyword, "is beyond 2**53"
        elif keyword in ("const", "enum") and _has_large_integer(value):
            yield keyword, "holds an integer beyond 2**53"
    types = node.get("type", "string")
    is_string = "string" in (types if isinstance(types, list) else [types])
    if "format" in node and is_string and node["format"] not in FORMATS:
        yield "format", f"is {node['format']!r:.80}, and not one of {', '.join(FORMATS)}"
    required = node["required"] if isinstance(node.get("required"), list) else []
    if _count(node, "minProperties") > len(required) + 1:
        yield "minProperties", "needs several keys that 'required' does not name"
    properties = node["properties"] if isinstance(node.get("properties"), dict) else {}
    if len(properties) - len(required) > _MAX_OPTIONAL:
        yield "properties", f"lists over {_MAX_OPTIONAL} that are optional"
    if "prefixItems" in node and isinstance(node.get("items"), list):
        yield "prefixItems", "stands beside a list in 'items'"


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _has_large_integer(value: object) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_large_integer, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > _LARGEST + 1


def _rewrite(node: Schema, closed: bool) -> None:
    """Drop what constrains nothing, and spell out what llguidance would miss."""
    for keyword in (*_INERT, *_UNSUPPORTED):
        node.pop(keyword, None)
    if not isinstance(node.get("items"), list):  # Inert then, but it would hide `prefixItems`.
        node.pop("additionalItems", None)
    for keyword, side in _BOUNDS.items():
        if _is_number(node.get(keyword)) and node[keyword] * side > _LARGEST:
            node[keyword] = _inside(node[keyword])
    if closed and "properties" in node:
        node.setdefault("additionalProperties", False)
    kind = node["format"] if isinstance(node.get("format"), str) else ""
    if kind in _FORMAT_PATTERNS:
        _also(node, {"pattern": _FORMAT_PATTERNS[kind]})
    elif kind in _INTEGER_FORMATS:
        low, high = _INTEGER_FORMATS[kind]
        _also(node, {"minimum": _inside(low), "maximum": _inside(high)})


def _inside(bound: float) -> int:
    """An integer just inside `bound`, that stays so when llguidance rounds it."""
    size = int(min(abs(bound), _WIDEST))
    if size > _LARGEST:
        size -= 2048  # two steps between doubles, at most
    return size if bound > 0 else -size


def _relax_tagged_union(root: Schema, node: Schema) -> None:
    """`oneOf` is `anyOf` if a tag tells the branches apart. llguidance sees none behind `$ref`."""
    try:
        branches: list[Any] = [
            resolve(root, each["$ref"]) if "$ref" in each else each for each in node["oneOf"]
        ]
        named = node.get("discriminator", {}).get("propertyName")
        for name in [named] if named else branches[0]["required"]:
            tags = [tag for each in branches for tag in _tags(each, name)]
            if None in tags or len(set(tags)) < len(tags) or "anyOf" in node:
                continue
            if not named and any(name not in each.get("required", ()) for each in branches):
                continue
            for each in branches:  # pydantic needs the tag even where it has a default.
                each["required"] = list(dict.fromkeys([*each.get("required", ()), name]))
            node["anyOf"] = node.pop("oneOf")
            node.pop("discriminator", None)
            return
    except (AttributeError, LookupError, TypeError):
        pass  # No such union. llguidance takes it if it can, and otherwise refuses it.


def _tags(branch: Schema, name: str) -> list[str | None]:
    """The strings that a property can be, with None for anything else."""
    tag = branch["properties"].get(name, {}) if branch["type"] == "object" else {}
    values = [tag["const"]] if "const" in tag else tag.get("enum", [None])
    return [each if isinstance(each, str) else None for each in values]


def _also(node: Schema, constraint: Schema) -> None:
    if isinstance(others := node.setdefault("allOf", []), list):
        others.append(constraint | ({"type": node["type"]} if "type" in node else {}))
