"""Reads a text that arrives in pieces. A generator here yields when it needs the next one."""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

from braze.llm.text.replies.formats import ID
from braze.llm.text.replies.markers import WHITESPACE

T = TypeVar("T")
Waits = Generator[None, None, T]


class Scanner:
    """What it finds does not depend on where the text was cut. It keeps only what is unread."""

    def __init__(self) -> None:
        self._text, self._at, self._is_final = "", 0, False

    def feed(self, text: str, *, final: bool) -> None:
        self._text, self._at, self._is_final = self._text[self._at :] + text, 0, final

    def peek(self, offset: int = 0) -> Waits[str]:
        """A character that lies ahead, or "" past the end."""
        while self._at + offset >= len(self._text) and not self._is_final:
            yield
        return self._text[self._at + offset : self._at + offset + 1]

    def skip(self, count: int = 1) -> None:
        self._at = min(self._at + count, len(self._text))

    def skip_any(self, characters: str = WHITESPACE) -> Waits[str]:
        """Returns the character that follows them."""
        while (ahead := (yield from self.peek())) and ahead in characters:
            self.skip()
        return ahead

    def match(self, pattern: str, offset: int = 0, *, or_cut: bool = False) -> Waits[int | None]:
        """Where `pattern` ends if it stands at `offset`. With `or_cut`, the text may end in it."""
        for wanted in pattern:
            ahead = yield from self.peek(offset)
            if wanted == " ":
                while ahead and ahead in WHITESPACE:
                    offset += 1
                    ahead = yield from self.peek(offset)
            elif ahead == wanted or (wanted == ID[0] and ahead.isalnum()):
                offset += 1
            else:
                return offset if or_cut and not ahead else None
        return offset

    def accept(self, *patterns: str, or_cut: bool = False) -> Waits[bool]:
        """Skip the first of `patterns` that lies ahead."""
        for pattern in patterns:
            if (end := (yield from self.match(pattern, or_cut=or_cut))) is not None:
                self.skip(end)
                return True
        return False

    def until(self, stops: tuple[str, ...], take: Callable[[str], object]) -> Waits[str]:
        """Hand over the text before the first of `stops`, and return that one, unread, or ""."""
        whole, begun = _finders(stops)
        while True:
            found = whole.search(self._text, self._at)
            edge = found or (None if self._is_final else begun.search(self._text, self._at))
            end = edge.start() if edge else len(self._text)
            text, self._at = self._text[self._at : end], end
            if text:
                take(text)
            if found or self._is_final:
                return found[0] if found else ""
            yield

    def through(self, stops: tuple[str, ...], take: Callable[[str], object]) -> Waits[str]:
        """As `until`, and skips the stop."""
        stop = yield from self.until(stops, take)
        self.skip(len(stop))
        return stop


@lru_cache(256)
def _finders(stops: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """For any of `stops`, and for an ending that may begin one."""
    beginnings = (rf"{re.escape(stop[:end])}\Z" for stop in stops for end in range(1, len(stop)))
    whole = "|".join(map(re.escape, stops))
    return re.compile(whole or "(?!)"), re.compile("|".join(beginnings) or "(?!)")
