"""Turns a growing list of tokens into text that only ever grows."""

import codecs
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import islice
from operator import itemgetter
from typing import NamedTuple

from braze.llm.text.tokenizer import Tokenizer

_MAX_PENDING_BYTES = 3


class _State(NamedTuple):
    seen: int  # How many of the tokens have been taken in, the prompt's included.
    previous: int | None  # The last token with text, or None at the start of a text.
    pending: bytes  # The first bytes of a character.
    pending_is_prompt: bool = False
    pieces: int = 0  # How many of the detokenizer's pieces count.
    length: int = 0  # The characters in them.
    held: str = ""  # What follows them, and may yet turn out to begin a stop string.
    cursors: tuple[int, ...] = (0,)  # In the stop strings: without special tokens, and with.
    stopped_by: str | None = None
    marks: int = 0  # How many of the detokenizer's marks count.


class Detokenizer:
    """The text of one completion. Each call costs in proportion to what is new.

    A token takes effect in one assignment to `_state`. So an update that was interrupted can be
    repeated, and other threads may read during one.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        stops: tuple[str, ...] = (),
        *,
        is_chat: bool = False,
        keeps_special: bool = False,
        keeps_stop: bool = False,
        keeps_space: bool = False,
        min_tokens: int = 0,
        markers: Mapping[int, str] | None = None,
    ) -> None:
        """A chat's answer is a text of its own. Any other completion continues the prompt's.

        The text can keep special tokens, the stop string, and the space that SentencePiece drops
        at the start of a text. A stop string that ends within `min_tokens` stops nothing.
        `markers` are the tokens for which `marked_text` has symbols.
        """
        self._tokenizer = tokenizer
        self._keeps_special, self._keeps_stop = keeps_special, keeps_stop
        self._keeps_space, self._unstoppable = keeps_space, len(prompt) + min_tokens
        self._stops = tokenizer.stop_strings(stops)
        self._pieces: list[tuple[int, str]] = []  # Each with its offset in the text.
        self._markers = markers or {}
        self._marks: list[tuple[int, int, str]] = []  # Each marker's span in the text, and symbol.
        spoken = (token for token in reversed(prompt) if token not in tokenizer.special_ids)
        last = [] if is_chat else list(islice(spoken, _MAX_PENDING_BYTES))
        _, pending = _decode_utf8(b"".join(map(tokenizer.token_bytes, reversed(last))))
        self._state = _State(
            seen=len(prompt),
            previous=last[0] if last else None,
            pending=pending,
            pending_is_prompt=True,
            cursors=(0, 0) if self._stops.has_special_tokens else (0,),
        )

    def update(self, token_ids: Sequence[int], *, final: bool = False) -> None:
        """Take in the new end of `token_ids`, the prompt and its output, up to a stop string.

        After the `final` update nothing is held back, not even half a character.
        """
        while self._state.seen < len(token_ids) and not self._state.stopped_by:
            self._state = self._after_token(self._state, token_ids[self._state.seen])
        if final and not self._state.stopped_by:
            state = self._state
            rest = "" if state.pending_is_prompt else state.pending.decode(errors="replace")
            self._state = self._after_text(state._replace(pending=b""), rest, final=True)

    @property
    def stopped_by(self) -> str | None:
        """The stop string before which the text ends."""
        return self._state.stopped_by

    @property
    def holds_text(self) -> bool:
        """Whether `certain_text` leaves out an ending that may begin a stop string."""
        return bool(self._state.held)

    def text(self, start: int = 0) -> str:
        """The text so far, from character `start` on."""
        state = self._state
        return self._read(state, start) + state.held[max(start - state.length, 0) :]

    def certain_text(self, start: int = 0) -> str:
        """The part of `text(start)` that no later token can take back, which is safe to stream."""
        return self._read(self._state, start)

    def marked_text(self, cursor: tuple[int, int]) -> tuple[str, tuple[int, int]]:
        """The certain text from `cursor` on, with symbols for markers, and the next cursor.

        The first cursor is (0, 0). What a stop string leaves of a marker is only text.
        """
        state, (first, marks) = self._state, cursor
        text, parts, at, end = self._read(state, first), [], first, state.length
        for start, stop, symbol in self._marks[marks : state.marks]:
            if stop > state.length:
                end = end if state.stopped_by else min(end, start)
                break
            parts += [text[at - first : start - first], symbol]
            at, marks = stop, marks + 1
        return "".join([*parts, text[at - first : end - first]]), (end, marks)

    def _read(self, state: _State, start: int) -> str:
        if start >= state.length:
            return ""
        first = bisect_right(self._pieces, start, hi=state.pieces, key=itemgetter(0)) - 1
        text = "".join(map(itemgetter(1), self._pieces[first : state.pieces]))
        return text[start - self._pieces[first][0] :]

    def _after_token(self, state: _State, token: int) -> _State:
        seen = state.seen + 1
        if token in self._tokenizer.special_ids and not self._keeps_special:
            state = self._marked(state, token, 0, 0) if token in self._markers else state
            return self._after_special(state._replace(seen=seen), token)
        if state.previous is None and self._keeps_space:
            data = self._tokenizer.token_bytes(token)
        else:
            data = self._tokenizer.bytes_after(state.previous, token)
        # A character that the prompt began and the output does not go on with is left out.
        is_dropped = state.pending_is_prompt and not b"\x80" <= data < b"\xc0"
        text, pending = _decode_utf8(data if is_dropped else state.pending + data)
        state = state._replace(seen=seen, previous=token, pending=pending, pending_is_prompt=False)
        if token in self._markers:
            state = self._marked(state, token, len(text) - len(data.decode()), len(text))
        return self._after_text(state, text)

    def _marked(self, state: _State, token: int, start: int, end: int) -> _State:
        """`start` and `end` count from the end of the text so far."""
        length = state.length + len(state.held)
        self._marks[state.marks :] = [(length + start, length + end, self._markers[token])]
        return state._replace(marks=state.marks + 1)

    def _after_special(self, state: _State, token: int) -> _State:
        if not self._stops.has_special_tokens:
            return state
        cursor = self._stops.step(state.cursors[1], token)
        if cursor not in self._stops.matches or state.seen <= self._unstoppable:
            return self._after_text(state._replace(cursors=(state.cursors[0], cursor)), "")
        length, stop = self._stops.matches[cursor]
        text = state.held if self._keeps_stop else state.held[: len(state.held) - length]
        if not length and not state.pending_is_prompt:
            text += state.pending.decode(errors="replace")
        return self._release(state._replace(held="", stopped_by=stop), text)

    def _after_text(self, state: _State, new: str, *, final: bool = False) -> _State:
        stops, text = self._stops, state.held + new
        if not stops.matches:
            return self._release(state, text)
        cursors, found = [], []
        for cursor in state.cursors:
            for end, character in enumerate(new, len(state.held) + 1):
                cursor = stops.step(cursor, character)  # noqa: PLW2901
                if match := stops.matches.get(cursor):
                    found.append((end - match[0], match[1], end))
            cursors.append(0 if final else cursor)
        if found and state.seen > self._unstoppable:
            start, stop, end = min(found)
            kept = text[: end if self._keeps_stop else start]
            return self._release(state._replace(held="", stopped_by=stop), kept)
        certain = len(text) - max(stops.lengths[cursor] for cursor in cursors)
        state = state._replace(held=text[certain:], cursors=tuple(cursors))
        return self._release(state, text[:certain])

    def _release(self, state: _State, text: str) -> _State:
        if not text:
            return state
        # Replaces the piece of an update that was interrupted before it took effect.
        self._pieces[state.pieces :] = [(state.length, text)]
        return state._replace(pieces=state.pieces + 1, length=state.length + len(text))


def _decode_utf8(data: bytes) -> tuple[str, bytes]:
    """The text, and the bytes at its end that may yet become a character."""
    text, used = codecs.utf_8_decode(data, "replace", False)
    return text, data[used:]
