"""What a chat template does with tools, calls and results, as found by trying it."""

import json
from functools import cached_property
from typing import Any

from braze.errors import BrazeError
from braze.llm.text.chat_template import ChatTemplate

Message = dict[str, Any]

_USER = {"role": "user", "content": "probe_question"}
_PARAMETERS = {
    "type": "object",
    "properties": {"probe_key": {"type": "string", "description": "d"}},
    "required": ["probe_key"],
}
_ARGUMENTS = {"probe_key": "it's"}


class Abilities:
    """Each is tried once, when a conversation first needs it."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template

    @cached_property
    def lists_tools(self) -> bool:
        return "probe_tool" in self._text([_USER], description="d", parameters=_PARAMETERS)

    @cached_property
    def needs_whole_tools(self) -> bool:
        """Whether it fails on a tool that has only a name."""
        return self.lists_tools and "probe_tool" not in self._text([_USER])

    @cached_property
    def takes_argument_text(self) -> bool:
        """Whether it needs arguments as JSON text. It would otherwise fail, or print a `dict`."""
        texts = [self._text(_round(_ARGUMENTS, content)) for content in ("", None)]
        return not any("probe_call0" in text and "{'probe_key'" not in text for text in texts)

    @cached_property
    def empty_content(self) -> str | None:
        """What a message with calls and no text holds, so that nothing else is printed for it."""
        empty, absent = (self._text(self._round(content)) for content in ("", None))
        if "probe_call0" in absent and ("probe_call0" not in empty or len(absent) < len(empty)):
            return None
        return ""

    @cached_property
    def shows_calls(self) -> bool:
        return "probe_call0" in self._text(self._round(self.empty_content))

    @cached_property
    def shows_several_calls(self) -> bool:
        return "probe_call1" in self._text(self._round(self.empty_content, calls=2))

    @cached_property
    def quotes_blindly(self) -> bool:
        """Whether it puts a string between apostrophes, and does not escape those within."""
        return "'it's'" in self._text(self._round(self.empty_content))

    @cached_property
    def shows_results(self) -> bool:
        messages = self._round(self.empty_content)
        if not self.shows_calls:
            messages[1] = {"role": "assistant", "content": "probe_answer"}
        return "probe_result0" in self._text(messages)

    @cached_property
    def drops_late_system(self) -> bool:
        """Whether it leaves out, or refuses, a system message that is not the first message."""
        first = {"role": "system", "content": "probe_first"}
        late = {"role": "system", "content": "probe_late"}
        text = self._text([first, _USER, {"role": "assistant", "content": "a"}, late, _USER])
        return "probe_late" not in text or "probe_first" not in text

    def _round(self, content: str | None, calls: int = 1) -> list[Message]:
        arguments = json.dumps(_ARGUMENTS) if self.takes_argument_text else _ARGUMENTS
        return _round(arguments, content, calls)

    def _text(self, messages: list[Message], **function: object) -> str:
        """Empty if the template fails."""
        if len(messages) > 1:
            function = {"description": "d", "parameters": _PARAMETERS}
        tools = [{"type": "function", "function": {"name": "probe_tool", **function}}]
        try:
            return self._template.text(messages, {"tools": tools})
        except BrazeError:
            return ""


def _round(arguments: object, content: str | None, calls: int = 1) -> list[Message]:
    ids = [f"probe000{index}" for index in range(calls)]
    functions = ({"name": f"probe_call{index}", "arguments": arguments} for index in range(calls))
    made = [
        {"id": ids[n], "type": "function", "function": each} for n, each in enumerate(functions)
    ]
    return [
        _USER,
        {"role": "assistant", "content": content, "tool_calls": made},
        *(
            {"role": "tool", "tool_call_id": each, "content": f"probe_result{index}"}
            for index, each in enumerate(ids)
        ),
    ]
