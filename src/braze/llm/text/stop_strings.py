"""Finds any of many stop strings at the cost of one: an Aho-Corasick automaton."""

import re
from collections import deque
from collections.abc import Iterable, Mapping

Symbol = str | int  # A character, or the id of a special token.


class StopStrings:
    """A state is the longest ending of the text so far that begins a stop string; 0 is none.

    A stop string that holds the text of a special token also matches that token itself, which
    adds no characters to the text. The automaton never changes, so completions share it.
    """

    def __init__(
        self, stops: Iterable[str], special: re.Pattern[str], special_ids: Mapping[str, int]
    ) -> None:
        """`special` matches the texts in `special_ids`."""
        self._edges: list[dict[Symbol, int]] = [{}]
        self.lengths = [0]  # For each state, the characters that it spans.
        # For a state that completes stop strings, the longest one's characters and text.
        self.matches: dict[int, tuple[int, str]] = {}
        self.has_special_tokens = False
        for stop in stops:
            self._add(stop, stop)
            if special.search(stop):
                self._add(_with_ids(stop, special, special_ids), stop)
                self.has_special_tokens = True

        self._fallbacks = [0] * len(self._edges)
        queue = deque(self._edges[0].values())
        while queue:
            parent = queue.popleft()
            for symbol, state in self._edges[parent].items():
                fallback = self._fallbacks[state] = self.step(self._fallbacks[parent], symbol)
                if fallback in self.matches:
                    self.matches.setdefault(state, self.matches[fallback])
                queue.append(state)

    def step(self, state: int, symbol: Symbol) -> int:
        while state and symbol not in self._edges[state]:
            state = self._fallbacks[state]
        return self._edges[state].get(symbol, 0)

    def _add(self, symbols: Iterable[Symbol], stop: str) -> None:
        state = 0
        for symbol in symbols:
            if symbol not in self._edges[state]:
                self._edges[state][symbol] = len(self._edges)
                self._edges.append({})
                self.lengths.append(self.lengths[state] + isinstance(symbol, str))
            state = self._edges[state][symbol]
        self.matches[state] = self.lengths[state], stop


def _with_ids(stop: str, special: re.Pattern[str], special_ids: Mapping[str, int]) -> list[Symbol]:
    symbols: list[Symbol] = []
    end = 0
    for token in special.finditer(stop):
        symbols += [*stop[end : token.start()], special_ids[token[0]]]
        end = token.end()
    return [*symbols, *stop[end:]]
