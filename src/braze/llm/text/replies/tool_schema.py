"""A tool's parameters: checked, and taken apart for the formats that do not write JSON."""

import json
import re
import time
from collections.abc import Iterable, Mapping
from functools import cache, cached_property
from itertools import product
from typing import TYPE_CHECKING, Any

from braze.errors import ArgumentError
from braze.llm.sampling import trial
from braze.llm.sampling.schema import FORMATS, Schema, check_size, enforceable, resolve, subschemas

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_TYPES = ("string", "number", "boolean", "null", "array", "object")
_ANNOTATIONS = frozenset(
    {"title", "description", "default", "examples", "$comment", "$id", "$defs", "definitions"}
    | {"discriminator", "x-guidance"}
)
_LOWER_BOUNDS = ("minimum", "exclusiveMinimum", "minLength", "minItems")
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems")
_UNMERGED = ("pattern", "format", "multipleOf", "items", "prefixItems", "additionalItems")
_LOOKAROUND = re.compile(r"\(\?<?[=!]")
_LOCAL_REFERENCE = re.compile(r'("\$ref": "#)(?=["/])')
_MAX_STEPS = 100_000
_MAX_REFERENCE_LEVELS = 1_000  # Each takes llguidance up to 5 kB of a thread's 8 MB of stack.
SLOW_SECONDS = 0.5  # to compile one tool, which usually takes a millisecond
NO_PARAMETERS = {"type": "object", "properties": {}}


def read_tools(
    functions: Iterable[Mapping[str, Any]], checked: set[str]
) -> dict[str, "ToolSchema"]:
    """Each one's schema, by name. `checked` has and gains those known to compile quickly."""
    tools = {
        each["name"]: ToolSchema(
            each["name"], each.get("parameters") or NO_PARAMETERS, strict=bool(each.get("strict"))
        )
        for each in functions
    }
    sources = ((_grammar(each.as_json(each.root)), each) for each in tools.values())
    unchecked = {source: each for source, each in sources if source not in checked}
    try:
        trial.run([each for each in unchecked if not trial.is_small(each)], 256, {})
    except trial.Failure as error:
        raise ArgumentError(f"the grammar of the tools cannot be enforced: {error}") from None
    deadline = time.thread_time() + trial.CPU_SECONDS
    for source, each in unchecked.items():
        if (began := time.thread_time()) > deadline:
            raise ArgumentError(f"compiling the tools' schemas takes over {trial.CPU_SECONDS} s")
        if reason := _fault(source):
            raise each.error(reason)
        each.is_slow = time.thread_time() - began > SLOW_SECONDS
    checked.update(source for source, each in unchecked.items() if not each.is_slow)
    return tools


class ToolSchema:
    """Made by `read_tools`, which sees that it is well formed and safe to compile.

    A branch is a schema with one `type`, and no `$ref`, `allOf`, `anyOf` or `oneOf`.
    """

    def __init__(self, tool: str, parameters: object, *, strict: bool) -> None:
        self._name = f"the schema of the tool {tool!r}"
        check_size(parameters, self._name)
        self.root = enforceable(parameters if strict else self._relaxed(parameters), self._name)
        self._options = self.root.pop("x-guidance")
        self.root.pop("$id", None)
        self.is_slow = False  # `admits_at` compiles a part of it again, between steps.
        self._steps = 0
        self._branches: dict[str, list[Schema]] = {}
        if _reference_levels(self.root) > _MAX_REFERENCE_LEVELS:
            raise self.error(f"its '$ref's could nest over {_MAX_REFERENCE_LEVELS:,} levels deep")

    def error(self, reason: str) -> ArgumentError:
        return ArgumentError(f"{self._name} cannot be enforced: {reason}")

    def as_json(self, node: Any) -> str:
        """`node` as a schema of its own for llguidance, in which its references still hold."""
        node = {"allOf": [node]} if isinstance(node, bool) else node
        fields = {key: value for key, value in node.items() if key not in _ANNOTATIONS}
        if '"$ref"' in json.dumps(fields):
            fields["$defs"] = {"root": self.root}
        text = json.dumps(fields | {"x-guidance": self._options}, ensure_ascii=False)
        return _LOCAL_REFERENCE.sub(r"\1/$defs/root", text)

    def branches(self, node: Any) -> list[Schema]:
        """A value fits `node` if it fits one of these."""
        key = json.dumps(node)
        if key not in self._branches:
            try:
                flat = self._flatten(node)
            except RecursionError:
                raise self.error("a '$ref' leads back to itself") from None
            self._branches[key] = [
                each | {"type": kind} for each in flat for kind in _types_in(each)
            ]
        return self._branches[key]

    def types_of(self, key: str) -> set[str]:
        """What the argument `key` may be."""
        return {each["type"] for node in self._arguments(key) for each in self.branches(node)}

    def admits_at(self, key: str, value: object) -> bool:
        return self.admits({"anyOf": self._arguments(key)}, value)

    def admits(self, node: Any, value: object) -> bool:
        from llguidance import LLMatcher

        matcher = LLMatcher(_bytes(), _grammar(self.as_json(node)), log_level=0)
        data = json.dumps(value, ensure_ascii=False).encode(errors="replace")
        return matcher.consume_tokens(list(data)) and matcher.is_accepting()

    @cached_property
    def objects(self) -> list[Schema]:
        """The branches that the arguments as a whole may take."""
        objects = [each for each in self.branches(self.root) if each["type"] == "object"]
        if not objects:
            raise self.error("its 'type' must be 'object'")
        return objects

    def _arguments(self, key: str) -> list[Any]:
        declared = [each for each in self.objects if key in each.get("properties", {})]
        nodes = [each["properties"][key] for each in declared]
        return nodes or [each.get("additionalProperties", True) for each in self.objects]

    def _relaxed(self, parameters: object) -> object:
        """Without what pydantic and zod write for common types, and no grammar can hold."""
        try:
            copy = json.loads(json.dumps(parameters))
        except (TypeError, ValueError):
            return parameters  # `enforceable` names the fault.
        for _, node in list(subschemas(copy)):
            node.pop("uniqueItems", None)
            node.pop("propertyNames", None)
            if node.get("format") not in FORMATS:
                node.pop("format", None)
            if _LOOKAROUND.search(str(node.get("pattern"))):
                del node["pattern"]
            if isinstance(node.get("anyOf"), list):  # zod's way to say that a value is optional
                node["anyOf"] = [each for each in node["anyOf"] if each != {"not": {}}]
        return copy

    def _flatten(self, node: Any) -> list[Schema]:
        if isinstance(node, bool):
            return [{}] * node
        own = {key: value for key, value in node.items() if key not in _ANNOTATIONS}
        choices = [self._flatten(each) for each in own.pop("allOf", ())]
        if "$ref" in own:
            reference = own.pop("$ref")
            target = resolve(self.root, reference)
            if target is None or reference.partition("/")[0] != "#":
                raise self.error(f"'$ref' is {reference!r:.80}, and not a JSON pointer")
            choices.append(self._flatten(target))
        # llguidance has seen that no two branches of a `oneOf` overlap.
        unions = [own.pop(keyword) for keyword in ("anyOf", "oneOf") if keyword in own]
        choices += ([flat for each in union for flat in self._flatten(each)] for union in unions)
        if "const" in own:
            choices.append([{"enum": [own.pop("const")]}])
        merged = [own]
        for choice in choices:
            self._steps += len(merged) * len(choice) + 1
            if self._steps > _MAX_STEPS:
                raise self.error("its 'anyOf' and 'allOf' make too many combinations")
            merged = [self._both(*pair) for pair in product(merged, choice)]
        return merged

    def _both(self, first: Schema, second: Schema) -> Schema:
        both = first | second
        if all("properties" in each or "additionalProperties" in each for each in (first, second)):
            names = {**first.get("properties", {}), **second.get("properties", {})}
            both["properties"] = {
                name: {"allOf": [_member(first, name), _member(second, name)]} for name in names
            }
        for key in first.keys() & second.keys() - {"properties"}:
            one, other = first[key], second[key]
            if one == other:
                continue
            if key == "type":
                both[key] = [kind for kind in _types_in(first) if kind in _types_in(second)]
                if {"integer", "number"} <= {*_types_in(first), *_types_in(second)}:
                    both[key] = [*both[key], "integer"]
            elif key == "required":
                both[key] = [*one, *other]
            elif key == "enum":
                both[key] = [value for value in one if value in other]
            elif key in _LOWER_BOUNDS + _UPPER_BOUNDS:
                both[key] = (max if key in _LOWER_BOUNDS else min)(one, other)
            elif key in ("items", "additionalProperties") and list not in (type(one), type(other)):
                both[key] = {"allOf": [one, other]}
            elif key in _UNMERGED:
                raise self.error(f"{key!r} has two values at once, which this format cannot hold")
        return both


def _reference_levels(root: Schema) -> int:
    """A bound on llguidance's recursion. `admits` may enter a chain where no trial has."""
    deepest: dict[str, int] = {}
    level: list[Any] = [root]
    depth = 0
    while level:
        depth += 1
        objects = [each for each in level if isinstance(each, dict)]
        deepest |= {each["$ref"]: depth for each in objects if isinstance(each.get("$ref"), str)}
        groups = (*map(dict.values, objects), *(each for each in level if isinstance(each, list)))
        level = [each for group in groups for each in group]
    return sum(deepest.values())


def _member(node: Schema, name: str) -> object:
    return node.get("properties", {}).get(name, node.get("additionalProperties", True))


def _types_in(node: Schema) -> list[str]:
    kinds = node.get("type", _TYPES)
    kinds = [kinds] if isinstance(kinds, str) else list(dict.fromkeys(kinds))
    if "enum" in node and not any(isinstance(value, str) for value in node["enum"]):
        return [kind for kind in kinds if kind != "string"]
    if "enum" in node and all(isinstance(value, str) for value in node["enum"]):
        return [kind for kind in kinds if kind == "string"]
    return kinds


def _grammar(schema: str) -> str:
    return f'{{"grammars": [{{"json_schema": {schema}}}]}}'


def _fault(source: str) -> str:
    from llguidance import LLMatcher

    is_error, messages = LLMatcher.validate_grammar_with_warnings(source, _bytes())
    return " ".join(messages[0].split())[:300] if is_error else ""


@cache
def _bytes() -> "LLTokenizer":
    from llguidance import LLTokenizer

    return LLTokenizer("byte")
