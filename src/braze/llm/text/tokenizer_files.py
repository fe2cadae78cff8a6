"""What a model's files say about its text, as plain data."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from braze.errors import ArgumentError, BrazeError, ModelError
from braze.llm.sources.files import read_json, read_text
from braze.llm.text.chat_options import ChatOptions

_TEMPLATE_FILES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}


@dataclass(frozen=True)
class TokenizerFiles:
    """All that a `Tokenizer` is built from. Nothing is read from disk after this is made."""

    origin: str  # The folder or file that errors name.
    tokenizer_json: str = field(repr=False)
    tokenizer_config: Mapping[str, Any] = field(default_factory=dict)
    special_tokens_map: Mapping[str, Any] = field(default_factory=dict)
    added_tokens: Mapping[str, int] = field(default_factory=dict)
    eos_ids: frozenset[int] = frozenset()
    chat_template: str | None = None
    tool_use_template: str | None = None  # for chats with tools, if the model has a second
    chat_template_error: str | None = None  # Why it could not be read. Only chat raises this.

    @classmethod
    def from_folder(cls, folder: Path) -> Self:
        config = read_json(folder / "tokenizer_config.json", optional=True)
        try:
            templates, template_error = _read_templates(folder, config), None
        except BrazeError as error:
            templates, template_error = {}, str(error)
        return cls(
            origin=str(folder),
            tokenizer_json=read_text(folder / "tokenizer.json"),
            tokenizer_config=config,
            special_tokens_map=read_json(folder / "special_tokens_map.json", optional=True),
            added_tokens=read_json(folder / "added_tokens.json", optional=True),
            eos_ids=model_eos_ids(folder),
            chat_template=templates.get("default"),
            tool_use_template=templates.get("tool_use"),
            chat_template_error=template_error,
        )

    def named_templates(self) -> dict[str, str]:
        named = {"default": self.chat_template, "tool_use": self.tool_use_template}
        return {name: source for name, source in named.items() if source is not None}

    def template_for(self, options: ChatOptions) -> str:
        named, given = self.named_templates(), options.chat_template
        if given is not None and given not in named and not re.search(r"\{[{%]", given):
            raise ArgumentError(
                f"chat_template must be a template's Jinja source, not {given!r:.80}"
            )
        if given is not None:
            return named.get(given, given)
        source = (self.tool_use_template if options.tools else None) or self.chat_template
        if source is None:
            raise ModelError(
                self.chat_template_error
                or f"{self.origin} has no chat template in chat_template.jinja or "
                "tokenizer_config.json; give it plain text instead (`generate`, or --raw on the "
                "command line)"
            )
        return source

    def settings(self) -> dict[str, Any]:
        """As in transformers, the map of special tokens wins only over an older config."""
        if "added_tokens_decoder" in self.tokenizer_config:
            return {**self.special_tokens_map, **self.tokenizer_config}
        return {**self.tokenizer_config, **self.special_tokens_map}

    def named_tokens(self) -> dict[str, str]:
        """The text of `bos_token`, `eos_token` and the like."""
        fields = self.settings()
        if isinstance(extra := fields.get("extra_special_tokens"), dict):
            fields |= extra
        texts = {
            name: value.get("content") if isinstance(value, dict) else value
            for name, value in fields.items()
            if name.endswith("_token")
        }
        return {name: text for name, text in texts.items() if isinstance(text, str)}


def _read_templates(folder: Path, tokenizer_config: Mapping[str, Any]) -> dict[str, str]:
    """By name. As in transformers, any in files of their own replace all of the config's."""
    paths = {name: folder / file for name, file in _TEMPLATE_FILES.items()}
    if files := {name: read_text(path) for name, path in paths.items() if path.exists()}:
        return files
    # Multimodal models keep theirs in the first, and may have a text-only one in the second.
    source = read_json(folder / "chat_template.json", optional=True).get("chat_template")
    source = source or tokenizer_config.get("chat_template")
    items = source if isinstance(source, list) else [{"name": "default", "template": source}]
    named = {
        str(each.get("name")): each.get("template") for each in items if isinstance(each, dict)
    }
    return {name: text for name, text in named.items() if isinstance(text, str) and text}


def model_eos_ids(folder: Path) -> frozenset[int]:
    # Chat models often name their end-of-turn token in only one of these places.
    return _eos_ids(folder / "config.json") | _eos_ids(folder / "generation_config.json")


def _eos_ids(path: Path) -> frozenset[int]:
    fields = read_json(path, optional=True)
    value = fields.get("eos_token_id")
    if value is None and isinstance(fields.get("text_config"), dict):
        value = fields["text_config"].get("eos_token_id")
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if not all(type(token) is int for token in ids):
        raise ModelError(f"{path}: eos_token_id must be an integer or a list of them: {value!r}")
    return frozenset(ids)
