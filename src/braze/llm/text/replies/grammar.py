"""The grammar of a whole reply: its reasoning, then its answer or its calls."""

import json
from collections.abc import Collection
from typing import TYPE_CHECKING

from braze.llm.text.replies.argument_grammar import ArgumentGrammar
from braze.llm.text.replies.formats import (
    GLM,
    HARMONY_END,
    HARMONY_NEXT,
    HARMONY_PREAMBLE,
    HARMONY_REASONING,
    LLAMA,
    NAME,
    CallFormat,
    ReasoningFormat,
)
from braze.llm.text.replies.lark import ANY_TEXT, Lark, either, literal, tokens, without

if TYPE_CHECKING:
    from braze.llm.text.replies.reply import Reply

_ANSWER = "answer"


def reply_grammar(reply: "Reply", answer: str | None) -> str:
    """`answer` and the result are Lark, or llguidance's JSON list of grammars."""
    builder = _Builder(reply, has_answer=answer is not None)
    is_harmony = reply.reasoning is HARMONY_REASONING
    source = builder.lark.source(builder.messages() if is_harmony else builder.sections())
    if answer is None:
        return source
    is_list = answer.lstrip().startswith("{")
    first, *rest = json.loads(answer)["grammars"] if is_list else [{"lark_grammar": answer}]
    return json.dumps({"grammars": [{"lark_grammar": source}, first | {"name": _ANSWER}, *rest]})


class _Builder:
    def __init__(self, reply: "Reply", *, has_answer: bool) -> None:
        self._reply, self._has_answer = reply, has_answer
        self._is_free = not (reply.must_call or has_answer)
        self.lark = Lark(reply.markers)

    def sections(self) -> str:
        lark, reply = self.lark, self._reply
        form = reply.reasoning
        if form is None or reply.start in ("answer", "continued"):
            return self._body()
        after = r"/\n{1,2}/? "
        if form.answer_open and self._has_answer:
            after += f"({lark.fixed(f' {form.answer_open}')})? "
        after += self._body()
        if reply.start == "after reasoning":
            return after
        if not reply.may_reason:
            is_open = reply.start == "reasoning"
            return f"{lark.fixed(f' {form.close}')} {after}" if is_open else self._body(form)
        thought = f"{self._text([form.close])} {after}"
        if reply.start == "reasoning":
            return thought
        # Whitespace must not be a way into reasoning for a model that is kept from its own first
        # word. GLM always reasons here, and begins with a line break.
        space = " " * (self._is_free or reply.calls is GLM)
        return either([f"{lark.fixed(space + form.open)} {thought}", self._body(form)])

    def messages(self) -> str:
        lark, reply = self.lark, self._reply
        rest = f"{self._text([HARMONY_END])} {lark.fixed(HARMONY_NEXT)}"
        start = f"({lark.fixed(HARMONY_REASONING.open)} {rest})? " if reply.may_reason else ""
        answer = f"@{_ANSWER}" if self._has_answer else self._text([])
        final = f"{lark.fixed(HARMONY_REASONING.answer_open)} {answer}"
        choices = [] if reply.must_call else [final]
        if reply.calls and reply.may_call:
            preamble = f"({lark.fixed(HARMONY_PREAMBLE)} {rest})? " if self._is_free else ""
            choices.append(preamble + self._calls(reply.calls))
        return f"{start}{either(choices)} {self._end()}"

    def _body(self, unopened: ReasoningFormat | None = None) -> str:
        """What follows the reasoning. It does not begin as `unopened` does."""
        lark, reply = self.lark, self._reply
        form = reply.calls if reply.tools else None
        triggers = form.triggers if form else ()
        is_bare = form is not None and not form.needs_trigger and reply.start != "continued"
        firsts = [*([unopened.open] if unopened else []), *(["{"] if is_bare else [])]
        choices = []
        if not reply.must_call:
            choices.append(f"@{_ANSWER}" if self._has_answer else self._text([], triggers, firsts))
        if form and reply.may_call:
            calls = self._calls(form)
            if self._is_free:
                lead = self._text(triggers, triggers, firsts)
            else:  # Beside an answer, whitespace would commit the model to a call.
                lead = either(lark.fixed(" " * reply.must_call + each) for each in triggers)
            choices += [f"{lead} {calls}", *([calls] if is_bare else [])]
        return lark.rule(f"{either(choices)} {self._end()}")

    def _text(
        self, closes: Collection[str], banned: Collection[str] = (), firsts: Collection[str] = ()
    ) -> str:
        """Free text that holds none of `banned` nor begins with `firsts`, then any of `closes`."""
        lark, control = self.lark, self.lark.markers.tokens
        visible = control.visible - {*closes, *banned, *firsts}
        text = ANY_TEXT
        # A lazy rule ends the text at such a marker, if it leads anywhere.
        spelled = [each for each in banned if lark.token(each) is None]
        if spelled and not (self._reply.may_call and self._reply.tools):
            text += f" & {without(spelled)}"
        first = text
        if starts := [each for each in firsts if not control.pattern.match(each)]:
            first += rf" & ~(/[ \t\r\n]*/ {either(map(literal, starts))} {ANY_TEXT})"
        if not visible:
            return self._ending(first, closes)
        word = tokens(control.ids[each] for each in visible)
        more = f"{lark.terminal(first)} {word} ({lark.terminal(text)} {word})* "
        more += self._ending(text, closes)
        return lark.rule(either([self._ending(first, closes), more]))

    def _ending(self, text: str, closes: Collection[str]) -> str:
        lark, choices = self.lark, []
        for close in closes:
            if (token := lark.token(close)) is None:
                choices.append(lark.rule(f"({text}) {literal(close)}", options="[lazy]"))
            else:
                choices.append(f"{lark.terminal(text)} {tokens([token])}")
        return either(choices or [lark.terminal(text)])

    def _calls(self, form: CallFormat) -> str:
        """From after the trigger."""
        lark, reply = self.lark, self._reply
        call = self._call(form)
        if form.separator is None or not reply.may_call_several:
            return lark.rule(f"{lark.fixed(form.open)} {call} {lark.fixed(form.close)}")
        more = f"({lark.fixed(form.separator)} {call})*"
        # Whitespace that the model writes after its last call must not commit it to another.
        close = lark.fixed(form.close or " ")
        return lark.rule(f"{lark.fixed(form.open)} {call} {more} {close}")

    def _call(self, form: CallFormat) -> str:
        lark, tools = self.lark, self._reply.tools
        grammars = {
            name: ArgumentGrammar(lark, form.arguments, tools[name])
            for name in self._reply.choosable
        }
        if form is LLAMA and self._has_answer:
            # Only JSON schemas can share the "{", so that the model may go on with any of them.
            return lark.rule(either(each.whole_call(name) for name, each in grammars.items()))
        arguments = {name: lark.rule(each.arguments()) for name, each in grammars.items()}
        # What tools have in common is written once, or hundreds of them would exhaust the lexer.
        afters: dict[str, list[str]] = {}
        for head in form.heads:
            before, after = map(lark.fixed, head.split(NAME))
            afters.setdefault(before, []).append(after)
        heads = []
        for before, after_name in afters.items():
            after = lark.rule(either(after_name))
            named = (f"{literal(name)} {after} {rule}" for name, rule in arguments.items())
            heads.append(f"{before} {lark.rule(either(named))}")
        return lark.rule(f"{either(heads)} {either(map(lark.fixed, form.tails))}")

    def _end(self) -> str:
        """The model's own EOS tokens are allowed wherever a grammar may end."""
        return f"{tokens(self._reply.end_ids)}?" if self._reply.end_ids else ""
