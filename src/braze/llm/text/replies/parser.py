"""Splits a reply into reasoning, content and tool calls while it is generated."""

import hashlib
import secrets
from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING

from braze.llm.deltas import CallArguments, CallStart, Content, Delta, Reasoning, ToolCall
from braze.llm.text.detokenizer import Detokenizer
from braze.llm.text.replies.arguments import ArgumentReader
from braze.llm.text.replies.formats import (
    HARMONY_BODY,
    HARMONY_END,
    HARMONY_NEXT,
    HARMONY_REASONING,
    NAME,
    CallFormat,
    ReasoningFormat,
)
from braze.llm.text.replies.markers import WHITESPACE
from braze.llm.text.replies.scanner import Scanner, Waits

if TYPE_CHECKING:
    from braze.llm.text.replies.reply import Reply


class ReplyReader:
    """One completion's deltas. Other threads may read them during an update.

    An update that was interrupted can be repeated: the same pieces are then parsed again.
    """

    def __init__(self, reply: "Reply", *, keeps_special: bool = False) -> None:
        self._reply, self._keeps_special, self._seed = reply, keeps_special, secrets.token_hex()
        self._pieces: list[tuple[str, tuple[int, int], bool]] = []  # text, cursor after, is final
        self._parser: _Parser | None = None
        self.deltas: list[Delta] = []
        self.reasoning_tokens = 0  # with the markers around them
        self.has_whole_calls = False

    def update(self, detokenizer: Detokenizer, generated: int, *, final: bool) -> None:
        text, cursor = detokenizer.marked_text(self._pieces[-1][1] if self._pieces else (0, 0))
        if text or final:
            self._pieces.append((text, cursor, final))
        parser, self._parser = self._parser, None
        parser = parser or _Parser(self._reply, self._seed, self._keeps_special)
        was_reasoning = parser.is_reasoning
        for text, _, is_final in self._pieces[parser.fed :]:
            parser.feed(text, final=is_final)
        if was_reasoning or parser.is_reasoning:
            self.reasoning_tokens = generated
        self.deltas, self.has_whole_calls = parser.deltas, parser.has_whole_calls
        self._parser = parser


def joined(deltas: list[Delta]) -> tuple[str, str | None, list[ToolCall]]:
    """The content, the reasoning and the calls."""
    content = "".join(each.text for each in deltas if isinstance(each, Content))
    reasoning = "".join(each.text for each in deltas if isinstance(each, Reasoning))
    calls: list[tuple[CallStart, list[str]]] = []
    for each in deltas:
        if isinstance(each, CallStart):
            calls.append((each, []))
        elif isinstance(each, CallArguments):
            calls[each.index][1].append(each.text)
    whole = [ToolCall(call.id, call.name, "".join(pieces)) for call, pieces in calls]
    return content, reasoning or None, whole


class _Parser:
    """Takes any text. What does not fit the format is content."""

    def __init__(self, reply: "Reply", seed: str, keeps_special: bool) -> None:
        self._reply, self._markers, self._seed = reply, reply.markers, seed
        self._keeps_special = keeps_special
        self._scanner = Scanner()
        self._new: list[Delta] = []
        self._space: list[str] = []  # It waits, since none ends reasoning or precedes a call.
        self._calls = 0
        self.deltas: list[Delta] = []
        self.fed, self.has_whole_calls, self.is_reasoning = 0, False, reply.start == "reasoning"
        is_harmony = reply.reasoning is HARMONY_REASONING
        self._steps = self._messages() if is_harmony else self._sections()

    def feed(self, text: str, *, final: bool) -> None:
        self._scanner.feed(text, final=final)
        next(self._steps, None)
        new, self._new = self._new, []
        self.deltas += _merged(new)
        self.fed += 1

    def _sections(self) -> Waits[None]:
        scanner, markers, reply = self._scanner, self._markers, self._reply
        closes = (yield from self._up_to_answer(reply.reasoning)) if reply.reasoning else ()
        calls = reply.calls if reply.may_call else None
        triggers = tuple(map(markers.exact, calls.triggers)) if calls else ()
        if calls and not calls.needs_trigger and reply.start != "continued":
            yield from self._call_list(calls, "")
        while stop := (yield from scanner.until((*triggers, *closes), self._content)):
            if calls and stop in triggers and (yield from self._call_list(calls, stop)):
                continue
            scanner.skip(len(stop))
            self._content(stop if stop in triggers else "")
        self._release_space()

    def _up_to_answer(self, form: ReasoningFormat) -> Waits[tuple[str, ...]]:
        """Returns the marker that will close the answer, if one has opened it."""
        scanner, markers, start = self._scanner, self._markers, self._reply.start
        opens = start == "turn" and (yield from scanner.accept(markers.pattern(f" {form.open}")))
        if opens or start == "reasoning":
            yield from self._reasoning(markers.exact(form.close))
        elif start != "after reasoning":
            return ()
        tag = markers.exact(form.answer_open)
        is_tagged = tag and (yield from scanner.accept(f" {tag}"))
        yield from scanner.skip_any("\n")
        return (markers.exact(form.answer_close),) if is_tagged else ()

    def _messages(self) -> Waits[None]:
        scanner, markers, reply = self._scanner, self._markers, self._reply
        body, end = markers.exact(HARMONY_BODY), markers.exact(HARMONY_END)
        channel = markers.exact("<|channel|>")
        while (yield from scanner.peek()):
            if reply.calls and reply.may_call and (yield from self._call_list(reply.calls, "")):
                continue
            pieces: list[str] = []
            has_body = yield from scanner.through((body,), pieces.append)
            header = "".join(pieces)
            if has_body and f"{channel}analysis" in header:
                yield from self._reasoning(end)
            elif has_body:
                yield from scanner.through((end,), self._content)
                self._release_space()
            elif channel not in header:
                self._content(header)
            yield from scanner.accept(markers.pattern(HARMONY_NEXT), or_cut=True)

    def _reasoning(self, close: str) -> Waits[None]:
        self.is_reasoning = True
        if not self._reply.is_continued:
            yield from self._scanner.skip_any()
        yield from self._scanner.through((close,), lambda text: self._text(Reasoning, text))
        self._space, self.is_reasoning = [], False

    def _call_list(self, form: CallFormat, trigger: str) -> Waits[bool]:
        """Reads nothing unless a whole head of a known tool lies ahead."""
        scanner, pattern = self._scanner, self._markers.pattern
        lead, first = trigger + pattern(form.open), self._calls
        while name := (yield from self._head(form, lead)):
            digest = hashlib.sha256(f"{self._seed}{self._calls}".encode()).hexdigest()
            self._new.append(CallStart(self._calls, f"call_{digest[:24]}", name))
            self._calls, self._space, self.has_whole_calls = self._calls + 1, [], False
            reader = ArgumentReader(scanner, self._markers, self._arguments)
            self.has_whole_calls = yield from reader.read(form.arguments, self._reply.tools[name])
            yield from scanner.skip_any()
            yield from scanner.accept(*map(pattern, form.tails), or_cut=True)
            if form.separator is None:
                break
            lead = pattern(form.separator)
        if self._calls == first:
            return False
        yield from scanner.accept(pattern(form.close), or_cut=True)
        yield from scanner.skip_any()
        return True

    def _head(self, form: CallFormat, lead: str) -> Waits[str]:
        scanner = self._scanner
        for head in form.heads:
            before, after = self._markers.pattern(head).split(NAME)
            if (at := (yield from scanner.match(lead + before))) is None:
                continue
            for name in sorted(self._reply.tools, key=len, reverse=True):
                end = yield from scanner.match(name + after, at)
                # At the very end, the name may be the beginning of another.
                if end is not None and (after or (yield from scanner.peek(end))):
                    scanner.skip(end)
                    return name
        return ""

    def _arguments(self, text: str) -> None:
        if text := self._markers.as_text(text, keeps_special=self._keeps_special):
            self._new.append(CallArguments(self._calls - 1, text))

    def _content(self, text: str) -> None:
        self._text(Content, text)
        if not self._reply.may_call:
            self._release_space()

    def _text(self, kind: type[Content | Reasoning], text: str) -> None:
        text = self._markers.as_text(text, keeps_special=self._keeps_special)
        if kept := text.rstrip(WHITESPACE):
            self._new.append(kind("".join(self._space) + kept))
            self._space = []
        self._space.append(text[len(kept) :])

    def _release_space(self) -> None:
        space, self._space = "".join(self._space), []
        if space:
            self._new.append(Content(space))


def _merged(deltas: list[Delta]) -> list[Delta]:
    """One delta for each run of text of a kind, so that a token makes few events."""
    merged: list[Delta] = []
    for _, group in groupby(deltas, type):
        first, *rest = run = list(group)
        if rest and not isinstance(first, CallStart):
            run = [replace(first, text="".join(getattr(each, "text", "") for each in run))]
        merged += run
    return merged
