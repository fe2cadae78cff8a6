"""Renders a conversation as the text that the model was trained on."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.filters import do_dictsort
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from braze.errors import ArgumentError, BrazeError, ModelError
from braze.llm.text.control_tokens import ControlTokens, any_of
from braze.llm.text.masking import Joined, Mask
from braze.llm.text.tokenizer_files import TokenizerFiles

Messages = Sequence[Mapping[str, Any]]
Variables = Mapping[str, Any]

_DEFAULTS = {"add_generation_prompt": True, "tools": None, "documents": None}
_END_TAG = "CONTINUE_FINAL_MESSAGE_TAG "  # transformers' own, which some templates look for
# transformers' own tag, which marks the assistant's words for training and renders nothing.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})")
# The methods of a string whose first argument is something to look for in it.
_SEARCHES = re.compile(
    r"r?(split|partition|find|index)|[lr]?strip|(starts|ends)with|remove(pre|suf)fix|replace|count"
)


class ChatTemplate:
    """The template comes with the checkpoint, so it runs in a sandbox."""

    def __init__(self, source: str, files: TokenizerFiles, control_tokens: ControlTokens) -> None:
        is_given = source not in files.named_templates().values()
        source = _GENERATION_TAG.sub(r"\1with\2", source)
        names = {"raise_exception": _refuse, **files.named_tokens()}
        self._pattern = control_tokens.pattern
        try:
            sandbox = _Sandbox()
            self._template = sandbox.from_string(source, names)
            tree = sandbox.parse(source)
            self.variables = {node.name for node in tree.find_all(nodes.Name) if node.ctx == "load"}
            kept = any_of(self._within_turns(control_tokens.visible))
            self._mask = Mask(control_tokens.ids, _names_in(tree), kept)
            self._masked_template = _MaskedSandbox(self._mask).from_tree(tree, names)
        except jinja2.TemplateError as error:
            if is_given:
                raise ArgumentError(f"chat_template is not valid: {error}") from None
            raise ModelError(f"the chat template in {files.origin} is not valid: {error}") from None

    def text(self, messages: Messages, variables: Variables) -> str:
        return _render(self._template, messages, variables, datetime.now().astimezone())

    def render(
        self,
        messages: Messages,
        variables: Variables,
        check_length: Callable[[str], None],
        *,
        continues: bool = False,
    ) -> tuple[str, list[re.Match[str]]]:
        """The prompt, and the control tokens in it that the template wrote.

        They are those that remain when it is rendered again with the caller's text masked. If it
        `continues`, it ends where the last message's text does.
        """
        now = datetime.now().astimezone()
        messages = [*messages[:-1], _with_end_tag(messages[-1])] if continues else messages
        text = _render(self._template, messages, variables, now)
        check_length(text)
        hidden = [self._mask.hide_message(each) for each in messages]
        values = {name: self._mask.hide(value, name) for name, value in variables.items()}
        masked = _render(self._masked_template, hidden, values, now)
        if continues:
            text, masked = text[: _tag_start(text)], masked[: _tag_start(self._mask.reveal(masked))]
        own = list(self._pattern.finditer(masked))
        if self._mask.reveal(masked) == self._mask.reveal(text):
            return text, own
        # The template did something to the text that the mask does not survive.
        found = list(self._pattern.finditer(text))
        if [each[0] for each in found] != [each[0] for each in own]:
            raise ArgumentError(
                "a message holds the text of a control token, and the model's chat template "
                "rewrites it so that it cannot be told from the template's own"
            )
        return text, found

    def _within_turns(self, markers: set[str]) -> set[str]:
        """Those that the template does not write between plain turns, so none can forge one."""
        turns = [{"role": role, "content": "\0"} for role in ("user", "assistant", "user")]
        try:
            text = self.text(turns, {}) if markers else ""
        except BrazeError:
            return set()
        frames = text.rpartition("\0")[0]  # The generation prompt may open a marker, as <think>.
        return {each for each in markers if frames and each not in frames}


class _Sandbox(ImmutableSandboxedEnvironment):
    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        self.filters["tojson"] = _to_json


class _MaskedSandbox(_Sandbox):
    """Comparisons and searches see through the mask, so a template takes the same branches.

    Qwen3's, for one, looks for `</think>` in earlier answers and cuts them there.
    """

    def __init__(self, mask: Mask) -> None:
        super().__init__()
        self._mask = mask
        self.filters["reveal"] = self._reveal
        self.filters["dictsort"] = self._dictsort
        self.filters["replace"] = self._replace

    def from_tree(self, tree: nodes.Template, names: dict[str, Any]) -> jinja2.Template:
        for node in list(tree.find_all((nodes.Compare, nodes.Operand))):
            assert isinstance(node, nodes.Compare | nodes.Operand)
            node.expr = nodes.Filter(node.expr, "reveal", [], [], None, None, lineno=node.lineno)
        tree.set_environment(self)
        return self.from_string(tree, names)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        text = getattr(function, "__self__", None)
        if isinstance(text, str) and args and _SEARCHES.fullmatch(function.__name__):
            args = (self._as_in(text, args[0]), *args[1:])
        return super().call(context, function, *args, **kwargs)

    def _reveal(self, value: object) -> object:
        reveal = self._mask.reveal
        return list(map(reveal, value)) if isinstance(value, list) else reveal(value)

    def _dictsort(self, value: Mapping[str, Any], *args: Any, **kwargs: Any) -> list[object]:
        masked = {self._mask.reveal(key): key for key in value}
        revealed = {key: value[each] for key, each in masked.items()}
        return [(masked[key], item) for key, item in do_dictsort(revealed, *args, **kwargs)]

    def _replace(self, text: object, old: object, new: object, count: int | None = None) -> str:
        sought = self._as_in(str(text), str(old))
        return str(text).replace(sought, str(new), -1 if count is None else count)

    def _as_in(self, text: str, sought: Any) -> Any:
        """`sought`, masked if that is how `text` holds it."""
        if isinstance(sought, tuple):
            return tuple(self._as_in(text, each) for each in sought)
        if isinstance(sought, str) and (masked := self._mask.hide_edges(sought)) in text:
            return masked
        return sought


def _names_in(tree: nodes.Template) -> set[str]:
    constants = {node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)}
    return constants | {node.attr for node in tree.find_all(nodes.Getattr)}


def _with_end_tag(message: Mapping[str, Any]) -> Mapping[str, Any]:
    content = message["content"]
    if isinstance(content, str):
        parts = content.parts if isinstance(content, Joined) else (content,)
        return {**message, "content": Joined(*parts, _END_TAG)}
    if not content or "text" not in content[-1]:
        raise ArgumentError("continue_final_message needs a last message that ends with text")
    last = {**content[-1], "text": content[-1]["text"] + _END_TAG}
    return {**message, "content": [*content[:-1], last]}


def _tag_start(text: str) -> int:
    """A template that trims the tag's space would have trimmed the message's too."""
    at = text.rfind(_END_TAG.strip())
    if at < 0:
        raise ArgumentError("the model's chat template leaves out the message to continue")
    return at if text.startswith(_END_TAG, at) else len(text[:at].rstrip())


def _render(
    template: jinja2.Template, messages: Messages, variables: Variables, now: datetime
) -> str:
    try:
        return template.render(
            {**_DEFAULTS, **variables}, messages=messages, strftime_now=now.strftime
        )
    except ArgumentError:
        raise
    except Exception as error:  # A template can raise whatever its expressions can.
        raise ModelError(f"the model's chat template failed: {error}") from error


def _refuse(reason: str) -> NoReturn:
    raise ArgumentError(f"the model's chat template refuses this conversation: {reason}")


def _to_json(value: object, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which the model never saw in training."""
    return json.dumps(value, **{"ensure_ascii": False, **options})
