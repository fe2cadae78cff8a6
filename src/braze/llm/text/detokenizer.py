"""Turns a growing list of tokens into text that only ever grows."""

from collections.abc import Callable

_INCOMPLETE = "\ufffd"  # what the first bytes of a character decode to
_MAX_CONTEXT = 8


class Detokenizer:
    """A token's text depends on the one before it (a leading space, a character's other bytes).

    So each new token is decoded together with a little context, whose own text is then cut off.
    """

    def __init__(
        self, decode: Callable[[list[int]], str], prompt: list[int], stops: tuple[str, ...]
    ) -> None:
        self._decode = decode
        self._stops = stops
        self._longest_stop = max(map(len, stops), default=0)
        self._start, self._end = self._context_start(prompt), len(prompt)
        self.text = ""
        self.stopped_by: str | None = None

    def update(self, token_ids: list[int], *, final: bool) -> None:
        """Take in the tokens not yet seen. Unless `final`, half a character waits for its rest."""
        if self.stopped_by:
            return
        context = self._decode(token_ids[self._start : self._end])
        piece = self._decode(token_ids[self._start :])[len(context) :]
        whole = final or not piece.endswith(_INCOMPLETE)
        text = self.text + (piece if whole else piece.rstrip(_INCOMPLETE))
        if self._stops and (found := self._find_stop(text)):
            self.text, self.stopped_by = text[: found[0]], found[1]
        elif piece and whole:
            self.text, self._start, self._end = text, self._end, len(token_ids)

    def certain_text(self) -> str:
        """The text so far, less an ending that may yet turn out to begin a stop string."""
        text = self.text
        for start in range(max(len(text) - self._longest_stop + 1, 0), len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return text[:start]
        return text

    def _find_stop(self, text: str) -> tuple[int, str] | None:
        unseen = max(len(self.text) - self._longest_stop + 1, 0)
        found = [(text.find(stop, unseen), stop) for stop in self._stops]
        return min(((at, stop) for at, stop in found if at >= 0), default=None)

    def _context_start(self, prompt: list[int]) -> int:
        """Where the prompt's last whole characters begin."""
        for start in reversed(range(max(len(prompt) - _MAX_CONTEXT, 0), len(prompt))):
            text = self._decode(prompt[start:])
            if text and _INCOMPLETE not in text:
                return start
        return len(prompt)
