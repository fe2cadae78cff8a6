"""One sequence's guesses for one step."""

import math

from braze.llm.engine.sequence import Sequence


class Draft:
    """It holds only tokens that the sequence's masks allow, and at most `room`."""

    def __init__(self, sequence: Sequence, room: int) -> None:
        self.sequence, self._room = sequence, room
        self.tokens: list[int] = []
        self.masks: list[bytes | None] = []  # after each
        self.gains: list[float] = []  # from each, in the logarithm of `expected`
        self.chances: list[float] = []  # that each is accepted, and so all before it
        self.chance = 1.0  # that all are
        self.expected = 1.0  # tokens from the step
        self.lookahead = sequence.lookahead()
        # What a model or a grammar guessed, and the kind of guess, by its place in the draft.
        self.guesses: dict[int, tuple[int, int]] = {}

    @property
    def is_open(self) -> bool:
        return len(self.tokens) < self._room

    @property
    def position(self) -> int:
        """Of the next token."""
        return len(self.sequence.token_ids) + len(self.tokens)

    def gain(self, rate: float) -> float:
        """From one more token, which would come true at this rate if it were reached."""
        return math.log1p(self.chance * rate / self.expected)

    def add(self, token: int, rate: float, least_gain: float) -> None:
        """If the token is not allowed, or is too unlikely, the draft ends before it."""
        gain, lookahead = self.gain(rate), self.lookahead
        if gain <= least_gain or (lookahead and not lookahead.push(token)):
            self.close()
            return
        self.tokens.append(token)
        self.masks.append(lookahead.mask if lookahead else None)
        self.gains.append(gain)
        self.chance *= rate
        self.chances.append(self.chance)
        self.expected += self.chance

    def close(self) -> None:
        self._room = 0

    def gains_less_redoing(self, known: int, per_row: float) -> list[float]:
        """For a hybrid: after a rejection, it computes the `known` and accepted tokens again."""
        gains, rows, least = [], known, math.inf
        for gain, chance, before in zip(
            self.gains, self.chances, [1.0, *self.chances], strict=False
        ):
            risk = (before - chance) * rows  # of this token being the first that is wrong
            rows += 1
            least = min(least, gain - per_row * risk)
            gains.append(least)
        return gains


def agreeing(drafts: list[int], tokens: list[int]) -> int:
    """How many of the first drafts are the first of `tokens`."""
    pairs = enumerate(zip(drafts, tokens, strict=False))
    return next((n for n, (x, y) in pairs if x != y), min(len(drafts), len(tokens)))
