"""Guesses the text that a grammar forces, such as a schema's keys, from the mask alone."""

from collections.abc import Callable
from functools import lru_cache

_MOST_CANDIDATES = 32


class ForcedTokens:
    """Forced text can still be cut in several ways. Models mostly take the longest token."""

    def __init__(self, token_bytes: Callable[[int], bytes]) -> None:
        self._token_bytes = lru_cache(4096)(token_bytes)

    def guess(self, mask: bytes) -> int | None:
        """The longest allowed token that all others agree with, as far as they go."""
        bits, texts = int.from_bytes(mask, "little"), {}
        if bits.bit_count() > _MOST_CANDIDATES:
            return None
        while bits:
            token = bits.bit_length() - 1
            bits ^= 1 << token
            texts[token] = self._token_bytes(token)
        for token in sorted(texts, key=lambda each: -len(texts[each])):
            text = texts[token]
            if all(text.startswith(each) or each.startswith(text) for each in texts.values()):
                return token
        return None
