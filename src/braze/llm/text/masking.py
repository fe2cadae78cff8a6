"""Disguises the caller's text, so that no control token can be formed from any part of it."""

import re
from collections.abc import Collection, Mapping
from numbers import Number
from types import SimpleNamespace
from typing import Any, Self

# Tangut letters, which `repr`, `strip` and changes of case leave alone. A text that holds some
# loses nothing: a masked text only shows where the markers are, and is never tokenised.
_FIRST_STAND_IN = 0x17000
_OWN_ROLES = ("system", "developer", "assistant")
_ROLES = frozenset({*_OWN_ROLES, "user", "tool"})
_SCHEMA_TYPES = ("string", "number", "integer", "boolean", "null", "array", "object", "function")


class Own(str):
    """Text that Braze writes in the template's stead, so that its markers are tokens."""


class Joined(str):
    """A message's content, and what Braze has added to it."""

    parts: tuple[str, ...]

    def __new__(cls, content: str, *added: str) -> Self:
        joined = super().__new__(cls, "".join([content, *added]))
        joined.parts = content, *added
        return joined


class Mask:
    """Swaps characters for stand-ins one for one, so every position in a text is kept.

    A string that gives a control token its first or last character loses that character. One
    that could lie wholly inside a control token loses its own first.
    """

    def __init__(
        self,
        control_tokens: Collection[str],
        template_names: Collection[str],
        kept: re.Pattern[str],
    ) -> None:
        """`template_names` are the keys and the string constants in the template's source.

        What `kept` matches is left as it is in the content of the assistant and the system.
        """
        self._kept = re.compile(f"({kept.pattern})")
        texts = [text.strip() for text in control_tokens if text.strip()]
        self._joined = "\0".join(texts).lower()
        self._longest = max(map(len, texts), default=0)
        self._edges = {text[at] for text in texts for at in (0, -1)}
        alphabet = sorted({*self._joined, *self._joined.upper(), *self._edges})
        self._stand_ins = {each: chr(_FIRST_STAND_IN + at) for at, each in enumerate(alphabet)}
        self._names = {name for name in template_names if name.isidentifier()} | _ROLES

    def hide_message(self, message: Mapping[str, Any]) -> Any:
        hidden, content = self.hide(message), message.get("content")
        if isinstance(content, str) and "content" in hidden:
            text, *added = content.parts if isinstance(content, Joined) else (content,)
            is_own = message.get("role") in _OWN_ROLES
            split = enumerate(self._kept.split(text) if is_own else [text])
            parts = [*(Own(part) if n % 2 else part for n, part in split), *added]
            hidden["content"] = "".join(p if isinstance(p, Own) else self.hide(p) for p in parts)
        return hidden

    def hide(self, value: Any, key: object = None) -> Any:
        """A copy of `value` with every string in it masked, but for what templates select by."""
        if isinstance(value, str):
            is_selector = key in ("role", "type", "reasoning_effort") and value in self._names
            is_selector |= key == "type" and value in _SCHEMA_TYPES
            return value if is_selector else self._hide_string(value)
        if value is None or isinstance(value, Number):
            return value
        if isinstance(value, Mapping):
            return {
                name if name in self._names else self.hide(name): self.hide(item, name)
                for name, item in value.items()
            }
        if isinstance(value, list | tuple):
            items = [self.hide(item, key) for item in value]
            return items if isinstance(value, list) else getattr(value, "_make", tuple)(items)
        # Any other object, such as a client library's tool call, is read by name or printed.
        fields = {name: getattr(value, name) for name in self._names if hasattr(value, name)}
        data = {name: item for name, item in fields.items() if not callable(item)}
        return SimpleNamespace(**self.hide(data)) if data else self._hide_string(str(value))

    def hide_edges(self, text: str) -> str:
        for character in self._edges:
            text = text.replace(character, self._stand_ins[character])
        return text

    def reveal(self, value: Any) -> Any:
        if isinstance(value, str) and not value.isascii():
            for character, stand_in in self._stand_ins.items():
                value = value.replace(stand_in, character)
        return value

    def _hide_string(self, text: str) -> str:
        core = text.strip()
        if core and len(core) <= self._longest and core.lower() in self._joined:
            text = text.replace(core[0], self._stand_ins.get(core[0], core[0]), 1)
        return self.hide_edges(text)
