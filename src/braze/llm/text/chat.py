"""From a conversation and its options to a prompt, and to what its reply may hold."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from braze.errors import ArgumentError, ModelError, warn_once
from braze.llm.text.abilities import Abilities
from braze.llm.text.chat_options import ChatOptions, Tool
from braze.llm.text.chat_template import ChatTemplate, Messages
from braze.llm.text.control_tokens import ControlTokens
from braze.llm.text.history import History
from braze.llm.text.replies import formats
from braze.llm.text.replies.markers import Markers
from braze.llm.text.replies.reply import Reply, Start
from braze.llm.text.replies.tool_schema import read_tools
from braze.llm.text.tokenizer_files import TokenizerFiles

_SWITCHES = ("enable_thinking", "thinking")
_HARMONY_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


class Chat:
    """One chat template in one vocabulary. Several threads may share it."""

    def __init__(
        self, source: str, files: TokenizerFiles, tokens: ControlTokens, eos_ids: Collection[int]
    ) -> None:
        self._tokens, self._origin = tokens, files.origin
        self._template = ChatTemplate(source, files, tokens)
        self._abilities = Abilities(self._template)
        self._native = formats.call_format(source)
        self._reasoning = formats.reasoning_format(source, tokens.ids)
        self._history = History(source, self._abilities, tokens, self._native, self._reasoning)
        self._calls = self._native or formats.HERMES
        self._markers = Markers(tokens, self._reasoning, self._calls)
        ends = (tokens.ids[each] for each in self._calls.end_tokens if each in tokens.ids)
        self._end_ids = frozenset(ends).difference(eos_ids)

    def encode(
        self, messages: Messages, options: ChatOptions, check_length: Callable[[str], None]
    ) -> tuple[str, list[int], Reply]:
        """The prompt, its ids, and its reply. `options` have been checked."""
        tools = options.tools or ()
        has_calls = any(each.get("tool_calls") for each in messages)
        if tools or has_calls:
            self._check_format()
        variables = self._variables(options)
        try:
            fitted, listed = self._history.fit(messages, tools)
            text, markers = self._template.render(
                fitted,
                variables | {"tools": listed},
                check_length,
                continues=options.continue_final_message,
            )
        except RecursionError:
            raise ArgumentError("a message is nested too deeply") from None
        except ModelError as error:
            if tools or has_calls or options.chat_template_kwargs or options.chat_template:
                raise ArgumentError(f"{error}, on the given tools, calls or options") from error
            raise
        if tools or has_calls or any(each["role"] == "tool" for each in messages):
            self._check_shown(messages, tools, variables)
        start = self._start(text, messages, options)
        if start == "turn" and self._is_unasked(variables):
            start = "answer"
        reply = self._reply(start, options)
        return text, self._tokens.encode(text, markers), reply

    def _check_format(self) -> None:
        if self._native:
            return
        if self._abilities.lists_tools or self._abilities.shows_calls:
            raise ArgumentError(
                "the model's chat template has a format for tool calls that Braze does not know"
            )
        warn_once(
            f"the chat template of {self._origin} has no tools, so Braze describes them in the "
            "system message; the model may not have been trained to call any"
        )

    def _variables(self, options: ChatOptions) -> dict[str, Any]:
        given, effort = dict(options.chat_template_kwargs or {}), options.reasoning_effort
        if effort is not None:
            names = self._template.variables
            implied: dict[str, object] = {s: effort != "none" for s in _SWITCHES if s in names}
            if self._reasoning is formats.HARMONY_REASONING:
                implied["reasoning_effort"] = _HARMONY_EFFORTS.get(effort, effort)
            elif "reasoning_effort" in names and (effort != "none" or not implied):
                implied["reasoning_effort"] = effort
            if not implied and self._reasoning is None and effort != "none":
                raise ArgumentError(
                    f"reasoning_effort is {effort!r}, but this model does not reason"
                )
            for name, value in implied.items():
                if given.setdefault(name, value) != value:
                    raise ArgumentError(
                        f"reasoning_effort is {effort!r}, but chat_template_kwargs set {name} "
                        f"to {given[name]!r:.80}"
                    )
        return given | {"add_generation_prompt": options.add_generation_prompt}

    def _check_shown(
        self, messages: Messages, tools: Sequence[Tool], variables: dict[str, Any]
    ) -> None:
        """Render again with a tag for each tool, call and result, and look for the tags."""
        parts: list[str] = []

        def tag(part: str) -> str:
            parts.append(part)
            return f"braze_tag_{len(parts) - 1}_"

        def tagged(item: Any, kind: str) -> dict[str, Any]:
            name = tag(f"{kind} {item['function']['name']!r}")
            return {**item, "function": {**item["function"], "name": name}}

        tools, copies = [tagged(each, "the tool") for each in tools], list(map(dict, messages))
        for index, each in enumerate(copies):
            if each["role"] == "tool":
                each["content"] = tag(f"the tool result in message {index}")
            if each.get("tool_calls"):
                each["tool_calls"] = [tagged(call, "a call of") for call in each["tool_calls"]]
        fitted, listed = self._history.fit(copies, tools)
        text = self._template.text(fitted, variables | {"tools": listed})
        shown = set(re.findall(r"braze_tag_(\d+)_", text))
        for index, part in enumerate(parts):
            if str(index) not in shown:
                raise ArgumentError(
                    f"in this conversation, the model's chat template would leave out {part}"
                )

    def _start(self, text: str, messages: Messages, options: ChatOptions) -> Start:
        form, is_continued = self._reasoning, options.continue_final_message
        if form is formats.HARMONY_REASONING:
            return "continued" if is_continued else "turn"
        begun = str(messages[-1]["content"]).strip() if is_continued else ""
        if form is None:
            return "continued" if begun else "turn"
        if begun.rfind(form.open) > begun.rfind(form.close):
            return "reasoning"
        if text.endswith(form.close):
            return "after reasoning"
        if begun:
            return "continued"
        if text.rstrip().endswith(form.open):
            return "reasoning"
        return "answer" if text.rstrip().endswith(form.close) else "turn"

    def _reply(self, start: Start, options: ChatOptions) -> Reply:
        reply = Reply(
            self._markers,
            self._reasoning,
            self._calls,
            start,
            is_continued=options.continue_final_message,
            may_reason=options.reasoning_effort != "none" or self._has_switch(start),
            end_ids=self._end_ids,
        )
        if self._calls is formats.HARMONY and start == "continued":
            if options.must_call:
                raise ArgumentError("this model cannot call a tool once its answer has begun")
            return reply
        functions = [tool["function"] for tool in options.tools or ()]
        is_named = options.must_call and options.tool_choice != "required"
        return replace(
            reply,
            tools=read_tools(functions, options.checked_schemas),
            choosable=options.choosable(),
            must_call=options.must_call,
            may_call_several=options.parallel_tool_calls and not is_named,
        )

    def _is_unasked(self, variables: dict[str, Any]) -> bool:
        """Granite 3 reasons only if asked to, and opens with words that an answer may have too."""
        return (
            self._reasoning is not None
            and self._tokens.pattern.match(self._reasoning.open) is None
            and "thinking" in self._template.variables
            and not variables.get("thinking")
        )

    def _has_switch(self, start: Start) -> bool:
        """Whether the template has turned reasoning off. If not, a grammar must."""
        return start != "reasoning" and not self._template.variables.isdisjoint(_SWITCHES)
