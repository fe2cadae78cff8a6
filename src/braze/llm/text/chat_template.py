"""Renders a conversation as the text that the model was trained on."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from braze.errors import ArgumentError, ModelError
from braze.llm.sources.files import read_json, read_text
from braze.llm.text.tokenizer import special_tokens

# transformers' own tag, which marks the assistant's words for training and renders nothing.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})")


def read_template(folder: Path) -> str | None:
    if (folder / "chat_template.jinja").exists():
        return read_text(folder / "chat_template.jinja")
    # Multimodal models keep theirs in the first, and may have a text-only one in the second.
    files = folder / "chat_template.json", folder / "tokenizer_config.json"
    sources = (read_json(file, optional=True).get("chat_template") for file in files)
    source = next(filter(None, sources), None)
    if isinstance(source, list):
        named = {
            item.get("name"): item.get("template") for item in source if isinstance(item, dict)
        }
        source = named.get("default")
    return source if isinstance(source, str) and source else None


class ChatTemplate:
    """The template comes with the checkpoint, so it runs in a sandbox."""

    def __init__(self, folder: Path) -> None:
        source = read_template(folder)
        if source is None:
            raise ModelError(
                f"{folder} has no chat template in chat_template.jinja or tokenizer_config.json; "
                "give it plain text instead (`generate`, or --raw on the command line)"
            )
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        names = {"raise_exception": _refuse, "strftime_now": _now, **special_tokens(folder)}
        try:
            self._template = environment.from_string(
                _GENERATION_TAG.sub(r"\1with\2", source), names
            )
        except jinja2.TemplateError as error:
            raise ModelError(f"the chat template in {folder} is not valid: {error}") from None

    def render(self, messages: Sequence[Mapping[str, Any]]) -> str:
        try:
            return self._template.render(
                messages=messages, add_generation_prompt=True, tools=None, documents=None
            )
        except ArgumentError:
            raise
        except Exception as error:  # A template can raise whatever its expressions can.
            raise ModelError(f"the model's chat template failed: {error}") from error


def _refuse(reason: str) -> NoReturn:
    raise ArgumentError(f"the model's chat template refuses this conversation: {reason}")


def _now(pattern: str) -> str:
    return datetime.now().astimezone().strftime(pattern)


def _to_json(value: object, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which the model never saw in training."""
    return json.dumps(value, **{"ensure_ascii": False, **options})
