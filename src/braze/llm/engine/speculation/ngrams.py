"""Guesses that a sequence goes on as it did the last time that it ended like this."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import count, cycle
from weakref import WeakValueDictionary

from braze.llm.engine.speculation.acceptance import AcceptanceRates

_ORDERS = 4, 2, 1
# A guess is of the kind of the longest of these that its match reaches. A match that takes up a
# copy again after an edit is far likelier to go on, so it has kinds of its own.
_LENGTHS = 0, 1, 2, 3, 4, 6, 10, 16
_FRESH = 0.0, 0.13, 0.38, 0.45, 0.6, 0.8, 0.87, 0.95
_RESUMED = 0.35, 0.72, 0.82, 0.85, 0.87, 0.87, 0.9, 0.95
_KINDS = [bisect_right(_LENGTHS, length) - 1 for length in range(_LENGTHS[-1] + 1)]
_COPY_LENGTH = 5  # of a match that counts as copying
_LONGEST_EDIT = 6  # tokens that are left out of a copy, or put into it


class _PromptIndex:
    """By the hash of an n-gram, the position after its last occurrence."""

    def __init__(self, token_ids: list[int]) -> None:
        self.token_ids = token_ids  # While the index lives, no other list has this one's id.
        self.ends: dict[int, int] = {}
        for order in _ORDERS:
            ngrams = zip(*(token_ids[first:] for first in range(order)), strict=False)
            self.ends.update(zip(map(hash, ngrams), count(order), strict=False))


_prompts: WeakValueDictionary[int, _PromptIndex] = WeakValueDictionary()  # by the list's id


class Ngrams:
    """Follows `token_ids` as it grows, in constant time a token.

    It checks its guess for every token, drafted or not. So it learns how far to trust a match of
    each length in this sequence, at no cost in steps.
    """

    def __init__(self, prompt_ids: list[int], token_ids: list[int]) -> None:
        self._prompt = _prompts.get(id(prompt_ids)) or _PromptIndex(prompt_ids)
        _prompts[id(prompt_ids)] = self._prompt
        self._token_ids, self._seen = token_ids, len(prompt_ids)
        self._ends: dict[int, int] = {}  # of the output
        self._record = AcceptanceRates(_FRESH + _RESUMED)
        # The `_length` tokens before `_cursor` are also the latest. A cursor of 0 is no match.
        self._cursor = self._length = 0
        self._is_resumed = False
        # Where the last copy broke off: in what it copied, and in the output.
        self._left_off = self._broken_at = 0

    def guesses(self) -> Iterator[tuple[int, float]]:
        """Each next token, and how likely it is if those before it are right."""
        while self._seen < len(self._token_ids):
            self._take_token()
        # A match that runs into the end repeats itself.
        positions = cycle(range(self._cursor, self._seen)) if self._cursor else ()
        for length, position in enumerate(positions, self._length):
            yield self._token_ids[position], self._record.rates[self._kind(length)]

    def _take_token(self) -> None:
        tokens, end = self._token_ids, self._seen + 1
        self._seen = end
        if self._cursor:
            is_hit = tokens[self._cursor] == tokens[end - 1]
            self._record.count(self._kind(self._length), is_hit=is_hit)
            if is_hit:
                self._cursor, self._length = self._cursor + 1, self._length + 1
            elif self._length >= (2 if self._is_resumed else _COPY_LENGTH):
                self._left_off, self._broken_at = self._cursor, end
                # Most edits put one token in the place of another.
                self._cursor, self._length, self._is_resumed = self._cursor + 1, 0, True
            else:
                self._cursor, self._length, self._is_resumed = 0, 0, False
        if self._left_off and self._length < _ORDERS[0]:
            nearby = tokens[self._left_off : min(self._left_off + _LONGEST_EDIT, end - 1)]
            if tokens[end - 1] in nearby:
                cursor = self._left_off + nearby.index(tokens[end - 1]) + 1
                self._consider(cursor, is_resumed=end - self._broken_at <= _LONGEST_EDIT)
        for order in _ORDERS:
            key = hash(tuple(tokens[max(end - order, 0) : end]))
            if order > self._length + 2 * self._is_resumed:
                self._consider(
                    self._ends.get(key) or self._prompt.ends.get(key, 0), is_resumed=False
                )
            self._ends[key] = end

    def _consider(self, cursor: int, *, is_resumed: bool) -> None:
        """Move there if it matches better."""
        tokens, end, length = self._token_ids, self._seen, 0
        most = min(cursor, _LENGTHS[-1]) if cursor < end else 0
        while length < most and tokens[cursor - 1 - length] == tokens[end - 1 - length]:
            length += 1
        if length > self._length:
            self._cursor, self._length, self._is_resumed = cursor, length, is_resumed

    def _kind(self, length: int) -> int:
        return _KINDS[min(length, _LENGTHS[-1])] + self._is_resumed * len(_LENGTHS)
