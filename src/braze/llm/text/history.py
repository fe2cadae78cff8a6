"""Fits tools, past calls and their results to what a template can show."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from braze.errors import ArgumentError
from braze.llm.text.abilities import Abilities, Message
from braze.llm.text.chat_options import Tool
from braze.llm.text.control_tokens import ControlTokens
from braze.llm.text.masking import Joined, Own
from braze.llm.text.replies import formats
from braze.llm.text.replies.formats import NAME, CallFormat
from braze.llm.text.replies.tool_schema import NO_PARAMETERS

_SHORT_ID = re.compile("[A-Za-z0-9]{9}")
_RESULT_OPEN, _RESULT_CLOSE = "<tool_response>", "</tool_response>"


class History:
    """It changes a conversation only where the template would fail, or lose or garble a part."""

    def __init__(
        self,
        source: str,
        abilities: Abilities,
        tokens: ControlTokens,
        form: CallFormat | None,
        reasoning: formats.ReasoningFormat | None,
    ) -> None:
        """`form` is the template's own. With none, calls and results are written as Hermes'."""
        self._source, self._can, self._tokens = source, abilities, tokens
        self._form, self._is_native, self._reasoning = form or formats.HERMES, bool(form), reasoning

    def fit(
        self, messages: Sequence[Any], tools: Sequence[Tool]
    ) -> tuple[list[Message], list[Tool] | None]:
        """The messages and the tools to give to the template."""
        fitted = [self._with_reasoning(each) for each in self._with_system_first(messages)]
        has_calls = any(each.get("tool_calls") for each in fitted)
        if has_calls:
            fitted = [each for turn in _turns(fitted) for each in self._turn(*turn)]
        if any(each["role"] == "tool" for each in fitted):
            is_foreign = not self._is_native and bool(tools or has_calls)
            fitted = self._with_results(fitted, as_user=is_foreign or not self._can.shows_results)
        if not tools:
            return fitted, None
        if not self._can.lists_tools:
            return self._with_tools(fitted, tools), None
        if self._can.needs_whole_tools:
            return fitted, [_whole(tool) for tool in tools]
        return fitted, list(tools)

    def _with_system_first(self, messages: Sequence[Any]) -> list[Message]:
        if "developer" not in self._source:
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        is_system = [each["role"] in ("system", "developer") for each in messages]
        if not (any(is_system[1:]) and self._can.drops_late_system):
            return list(messages)
        count = [*is_system, False].index(False)
        merged = "\n\n".join(map(_text, messages[:count]))
        fitted = [{**messages[0], "content": merged}] if count else []
        return fitted + [
            {**each, "role": "user"} if late else each
            for each, late in zip(messages[count:], is_system[count:], strict=True)
        ]

    def _with_reasoning(self, message: Message) -> Message:
        reasoning = message.get("reasoning_content")
        if not reasoning:
            return message
        if self._reasoning is formats.MISTRAL_REASONING:
            chunks = {"thinking": reasoning}, {"text": _text(message)}
            return {**message, "content": [{"type": next(iter(each))} | each for each in chunks]}
        if self._reasoning is formats.HARMONY_REASONING and message.get("tool_calls"):
            # Its template takes only one of the two, and shows either as reasoning.
            both = "\n\n".join(filter(None, (reasoning, _text(message))))
            return {**message, "content": "", "thinking": both}
        return message

    def _turn(self, message: Message, results: list[Message]) -> list[Message]:
        """A message, and the results that follow it."""
        if not message.get("tool_calls"):
            return [message, *results]
        calls = message["tool_calls"]
        # Most templates show no ids, so only the order says which result is whose.
        order = {call.get("id"): index for index, call in enumerate(calls)}
        if all(each.get("tool_call_id") in order for each in results):
            results = sorted(results, key=lambda each: order[each.get("tool_call_id")])
        if not (self._is_native and self._can.shows_calls):
            return [self._with_calls_in_content(message), *results]
        calls = [self._call(each) for each in calls]
        if "[TOOL_CALLS]" in self._form.triggers:
            results = [
                {**each, "tool_call_id": _short(each.get("tool_call_id"))} for each in results
            ]
            calls = [{**each, "id": _short(each.get("id"))} for each in calls]
        message = {**message, "content": message["content"] or self._can.empty_content}
        if len(calls) == 1 or self._can.shows_several_calls:
            return [{**message, "tool_calls": calls}, *results]
        if len(results) != len(calls):
            raise ArgumentError(
                f"a message has {len(calls)} tool calls and {len(results)} results, but the "
                "model's chat template takes calls one at a time, each with its result"
            )
        later = {"role": "assistant", "content": self._can.empty_content}
        return [
            each
            for index, (call, result) in enumerate(zip(calls, results, strict=True))
            for each in ({**(later if index else message), "tool_calls": [call]}, result)
        ]

    def _call(self, call: Message) -> Message:
        function = call["function"]
        arguments = function["arguments"]
        if self._can.takes_argument_text:
            arguments = arguments if isinstance(arguments, str) else _json(arguments)
        else:
            arguments = {self._unclosed(k): self._argument(v) for k, v in _object(call).items()}
        return {**call, "function": {**function, "arguments": arguments}}

    def _argument(self, value: object) -> object:
        if isinstance(value, str) and self._can.quotes_blindly:
            return value.replace("\\", "\\\\").replace("'", "\\'")
        return self._unclosed(value)

    def _unclosed(self, value: Any, close: str | None = None) -> Any:
        r"""Text could forge a closing tag that is no token. `<\/tag>` closes nothing."""
        close = close or self._form.arguments.value_close
        if not close or close in self._tokens.ids:
            return value
        if isinstance(value, dict):
            return {self._unclosed(k, close): self._unclosed(v, close) for k, v in value.items()}
        if isinstance(value, list):
            return [self._unclosed(each, close) for each in value]
        return value.replace(close, close.replace("/", "\\/")) if isinstance(value, str) else value

    def _with_calls_in_content(self, message: Message) -> Message:
        calls = [(each["function"]["name"], _object(each)) for each in message["tool_calls"]]
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        text = _text(message)
        return rest | {"content": Joined(text, "\n" * bool(text), *self._written(calls))}

    def _written(self, calls: list[tuple[str, dict[str, Any]]]) -> Iterator[str]:
        """The calls as the model would write them."""
        form = self._form
        if form.arguments not in (formats.JSON, formats.PYTHON) or not form.triggers:
            raise ArgumentError("the model's chat template leaves out past tool calls")
        before, after = form.heads[0].replace(formats.ID, "0" * len(formats.ID)).split(NAME)
        lead = form.triggers[0] * form.needs_trigger + form.open
        for name, arguments in calls:
            yield from (Own(lead + before), name, Own(after))
            if form.arguments is formats.JSON:
                yield _json(arguments)
            else:
                yield f"({', '.join(f'{key}={_python(each)}' for key, each in arguments.items())})"
            yield Own(form.tails[0])
            lead = "\n" if form.separator is None else form.separator
        yield Own(form.close)

    def _with_results(self, messages: list[Message], *, as_user: bool) -> list[Message]:
        if as_user or _RESULT_CLOSE in self._source:
            messages = [
                {**each, "content": self._unclosed(each["content"], _RESULT_CLOSE)}
                if each["role"] == "tool"
                else each
                for each in messages
            ]
        if not as_user:
            return messages
        fitted: list[Message] = []
        # Some templates want the user and the assistant to alternate.
        for _, group in groupby(messages, lambda each: each["role"] in ("tool", "user")):
            run = list(group)
            if all(each["role"] != "tool" for each in run):
                fitted += run
                continue
            parts: list[str] = []
            for each in run:
                tagged = Own(f"{_RESULT_OPEN}\n"), _text(each), Own(f"\n{_RESULT_CLOSE}")
                parts += ["\n", *(tagged if each["role"] == "tool" else [_text(each)])]
            fitted.append({"role": "user", "content": Joined("", *parts[1:])})
        return fitted

    def _with_tools(self, messages: list[Message], tools: Sequence[Tool]) -> list[Message]:
        has_system = messages[0]["role"] == "system"
        system = messages[0] if has_system else {"role": "system", "content": ""}
        functions = [tool["function"] for tool in tools]
        if self._form is formats.PHI:
            system = {**system, "tools": _json(functions)}
        else:
            text = _text(system)
            content = Joined(
                text,
                "\n\n" * bool(text) + "# Tools\n\nYou can call these functions:\n",
                "".join(f"{_json(each)}\n" for each in functions),
                "\nWrite each call in exactly this form, and then wait for its result:\n",
                *self._written([("function_name", {"argument_name": "value"})]),
            )
            system = {**system, "content": content}
        return [system, *messages[has_system:]]


def _turns(messages: list[Message]) -> list[tuple[Message, list[Message]]]:
    turns: list[tuple[Message, list[Message]]] = []
    for each in messages:
        if each["role"] == "tool" and turns:
            turns[-1][1].append(each)
        else:
            turns.append((each, []))
    return turns


def _text(message: Message) -> str:
    """The content of a message for a model that sees is a list of parts."""
    content = message["content"]
    if isinstance(content, str):
        return content
    if any(part["type"] != "text" for part in content):
        raise ArgumentError(
            f"the model's chat template has no place for an image in this {message['role']} message"
        )
    return "\n".join(part["text"] for part in content)


def _whole(tool: Tool) -> Tool:
    given = {key: value for key, value in tool["function"].items() if value is not None}
    return {**tool, "function": {"description": "", "parameters": NO_PARAMETERS} | given}


def _object(call: Message) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    return dict(json.loads(arguments) if isinstance(arguments, str) else arguments)


def _short(call_id: object) -> str:
    """Mistral's templates refuse any other id than 9 letters and digits."""
    if isinstance(call_id, str) and _SHORT_ID.fullmatch(call_id):
        return call_id
    return hashlib.sha256(ascii(call_id).encode()).hexdigest()[:9]


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _python(value: object) -> str:
    if isinstance(value, dict):
        return f"{{{', '.join(f'{_json(key)}: {_python(each)}' for key, each in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_python, value))}]"
    return _json(value) if isinstance(value, str) else repr(value)
