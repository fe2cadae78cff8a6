"""Formats' patterns in one vocabulary, where a marker that is a token differs from its text."""

import re
from dataclasses import astuple

from braze.llm.text.control_tokens import ControlTokens
from braze.llm.text.replies.formats import (
    GEMMA_QUOTE,
    HARMONY_NEXT,
    CallFormat,
    ReasoningFormat,
)

WHITESPACE = " \t\r\n"
SYMBOL = re.compile("([\ud800-\udfff])")
_FIRST_SYMBOL = 0xD800
_GAP = re.compile(r"\s*([{}\[\],:])\s*|\s+")


class Markers:
    """Each marker token stands as one lone surrogate, a symbol that no decoded text can hold."""

    def __init__(
        self, tokens: ControlTokens, reasoning: ReasoningFormat | None, calls: CallFormat | None
    ) -> None:
        formats = [astuple(each) for each in (reasoning, calls) if each]
        used = dict.fromkeys(tokens.pattern.findall(f"{formats}{GEMMA_QUOTE}{HARMONY_NEXT}"))
        self.tokens = tokens
        self._symbols = {text: chr(_FIRST_SYMBOL + index) for index, text in enumerate(used)}
        self.symbols = {tokens.ids[text]: symbol for text, symbol in self._symbols.items()}
        self.ids = {symbol: token for token, symbol in self.symbols.items()}
        self._texts = {ord(symbol): text for text, symbol in self._symbols.items()}
        self._shown = {at: text * (text in tokens.visible) for at, text in self._texts.items()}

    def exact(self, text: str) -> str:
        """`text` with symbols for its markers."""
        return self.tokens.pattern.sub(lambda found: self._symbols.get(found[0], found[0]), text)

    def pattern(self, text: str) -> str:
        """As `exact`, and with one space wherever whitespace may stand."""
        spaced = _GAP.sub(lambda gap: f" {gap[1]} " if gap[1] else " ", self.exact(text))
        return spaced.replace("  ", " ")

    def as_text(self, text: str, *, keeps_special: bool) -> str:
        """Symbols that turned out to mark nothing read as any other token does."""
        return text.translate(self._texts if keeps_special else self._shown)
