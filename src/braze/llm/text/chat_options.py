"""What a chat takes besides its messages. Names follow OpenAI's and vLLM's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    """Checked when a chat is prepared. None leaves a choice to the model's template."""

    tools: Sequence[Mapping[str, Any]] | None = None  # in OpenAI's chat format
    tool_choice: str | Mapping[str, Any] | None = None  # "auto", "none", "required" or a function
    parallel_tool_calls: bool = True
    chat_template: str | None = None  # Jinja source, in place of the model's own
    chat_template_kwargs: Mapping[str, Any] | None = None
    reasoning_effort: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
