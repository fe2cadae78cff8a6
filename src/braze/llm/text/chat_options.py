"""What a chat takes besides its messages. Names follow OpenAI's and vLLM's."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypedDict

from braze.errors import ArgumentError, ArgumentTypeError
from braze.llm.sampling.schema import check_size

_TOOL_NAME = re.compile(r"[\w.:/-]{1,128}")
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_MAX_TOOLS = 1_000
_RESERVED = ("messages", "tools", "add_generation_prompt", "raise_exception", "strftime_now")

Tool = Mapping[str, Any]


class ChatKeywords(TypedDict, total=False):
    """`ChatOptions`, as `LLM.chat` and `LLM.stream` take them."""

    tools: Sequence[Tool] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool
    chat_template: str | None
    chat_template_kwargs: Mapping[str, Any] | None
    reasoning_effort: str | None
    add_generation_prompt: bool
    continue_final_message: bool


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    """Checked when a chat is prepared. docs/tools.md describes each."""

    tools: Sequence[Tool] | None = None  # in OpenAI's chat format
    tool_choice: str | Mapping[str, Any] | None = None  # "auto", "none", "required" or a function
    parallel_tool_calls: bool = True
    chat_template: str | None = None  # Jinja source, in place of the model's own
    chat_template_kwargs: Mapping[str, Any] | None = None
    reasoning_effort: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    # The schemas that have passed `read_tools`, so that a batch of chats checks each only once.
    checked_schemas: set[str] = field(default_factory=set, init=False, repr=False, compare=False)

    @classmethod
    def of(cls, keywords: ChatKeywords) -> Self:
        for name in keywords.keys() - ChatKeywords.__annotations__:
            raise ArgumentTypeError(f"a chat takes no argument {name!r}")
        return cls(**keywords)

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in (None, "auto", "none")

    def check(self) -> None:
        for name in ("parallel_tool_calls", "add_generation_prompt", "continue_final_message"):
            if not isinstance(value := getattr(self, name), bool):
                raise ArgumentTypeError(f"{name} must be True or False, not {value!r:.80}")
        if self.continue_final_message and self.add_generation_prompt:
            raise ArgumentError("continue_final_message needs add_generation_prompt to be false")
        if not isinstance(self.chat_template, str | None):
            raise ArgumentTypeError(f"chat_template is a string, not {self.chat_template!r:.80}")
        if (effort := self.reasoning_effort) not in (None, *EFFORTS):
            raise ArgumentError(
                f"reasoning_effort is one of {', '.join(EFFORTS)}, not {effort!r:.80}"
            )
        kwargs = {} if self.chat_template_kwargs is None else self.chat_template_kwargs
        if not isinstance(kwargs, Mapping) or not all(isinstance(key, str) for key in kwargs):
            raise ArgumentTypeError(f"chat_template_kwargs is a dict by name, not {kwargs!r:.80}")
        for name in _RESERVED:
            if name in kwargs:
                raise ArgumentError(f"chat_template_kwargs cannot set {name!r}")
        if self.tools is not None:
            _check_tools(self.tools)
        self.choosable()

    def choosable(self) -> tuple[str, ...]:
        """The tools that the model may call."""
        names = tuple(tool["function"]["name"] for tool in self.tools or ())
        match self.tool_choice:
            case "none":
                return ()
            case "required" if not names:
                raise ArgumentError("tool_choice is 'required', but there are no tools")
            case None | "auto" | "required":
                return names
            case {"type": "function", "function": {"name": str(name)}}:
                if name not in names:
                    raise ArgumentError(f"tool_choice names {name!r:.80}, which is not in tools")
                return (name,)
        raise ArgumentError(
            "tool_choice is 'auto', 'none', 'required' or {'type': 'function', 'function': "
            f"{{'name': ...}}}}, not {self.tool_choice!r:.80}"
        )


def _check_tools(tools: object) -> None:
    if not isinstance(tools, list | tuple):
        raise ArgumentTypeError(f"tools is a list, not {tools!r:.80}")
    if len(tools) > _MAX_TOOLS:
        raise ArgumentError(f"there are {len(tools):,} tools, and the limit is {_MAX_TOOLS:,}")
    check_size(tools, "tools")
    names = set()
    for index, tool in enumerate(tools):
        match tool:
            case {"type": "function", "function": {"name": str(name)} as function}:
                check_tool_name(name)
            case _:
                raise ArgumentError(
                    f"tools[{index}] must be {{'type': 'function', 'function': {{'name': ..., "
                    f"'description': ..., 'parameters': ...}}}}, not {tool!r:.80}"
                )
        for key, kind in (("description", str), ("parameters", dict), ("strict", bool)):
            if not isinstance(value := function.get(key), kind | None):
                raise ArgumentTypeError(
                    f"{key!r} of the tool {name!r} must be a {kind.__name__}, not {value!r:.80}"
                )
        if name in names:
            raise ArgumentError(f"two tools are named {name!r}")
        names.add(name)


def check_tool_name(name: str) -> None:
    """Templates write names with no quotes or escapes."""
    if not _TOOL_NAME.fullmatch(name):
        raise ArgumentError(
            f"a tool's name is 1 to 128 letters, digits and any of _-.:/, not {name!r:.80}"
        )
