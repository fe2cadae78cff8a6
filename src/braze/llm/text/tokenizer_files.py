"""What a model's files say about its text, as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from braze.errors import BrazeError, ModelError
from braze.llm.sources.files import read_json, read_text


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
    chat_template_error: str | None = None  # Why it could not be read. Only chat raises this.

    @classmethod
    def from_folder(cls, folder: Path) -> Self:
        config = read_json(folder / "tokenizer_config.json", optional=True)
        try:
            template, template_error = _read_template(folder, config), None
        except BrazeError as error:
            template, template_error = None, str(error)
        return cls(
            origin=str(folder),
            tokenizer_json=read_text(folder / "tokenizer.json"),
            tokenizer_config=config,
            special_tokens_map=read_json(folder / "special_tokens_map.json", optional=True),
            added_tokens=read_json(folder / "added_tokens.json", optional=True),
            eos_ids=model_eos_ids(folder),
            chat_template=template,
            chat_template_error=template_error,
        )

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


def _read_template(folder: Path, tokenizer_config: Mapping[str, Any]) -> str | None:
    if (folder / "chat_template.jinja").exists():
        return read_text(folder / "chat_template.jinja")
    # Multimodal models keep theirs in the first, and may have a text-only one in the second.
    source = read_json(folder / "chat_template.json", optional=True).get("chat_template")
    source = source or tokenizer_config.get("chat_template")
    if isinstance(source, list):
        items = (item for item in source if isinstance(item, dict))
        source = next((item.get("template") for item in items if item.get("name") == "default"), "")
    return source if isinstance(source, str) and source else None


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
