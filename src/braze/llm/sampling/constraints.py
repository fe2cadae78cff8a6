"""Which tokens a completion may draw next, as a mask with a bit for each token.

Masks are made where the sequences are, and travel with the step's plan, so a runner keeps no
state for them. Bit `t % 8` of byte `t // 8` stands for token `t`, in whole 32-bit words.
"""

from collections.abc import Collection, Iterable, Sequence

from braze.errors import GrammarError
from braze.llm.sampling.allowance import TimeAllowance
from braze.llm.sampling.grammar import Grammar, GrammarState
from braze.runtime.arithmetic import cdiv

_SLOW_MASK_SECONDS = 0.002  # Such a grammar is not worth running ahead, and would hold others up.


def mask_words(vocab_size: int) -> int:
    return cdiv(vocab_size, 32)


class Constraints:
    """Never changes, so all completions with the same options share one.

    `bad_words` are runs of tokens whose last may not follow the others. Until `min_tokens`, the
    tokens that would end a completion are banned too.
    """

    def __init__(
        self,
        vocab_size: int,
        *,
        grammar: Grammar | None,
        allowed_ids: Iterable[int] | None,
        bad_words: Iterable[Sequence[int]],
        min_tokens: int,
        stop_ids: Collection[int],
        eos_ids: Collection[int],
        ignore_eos: bool,
    ) -> None:
        self.grammar = grammar
        self._size, self._min_tokens = 4 * mask_words(vocab_size), min_tokens
        self._everything = (1 << vocab_size) - 1
        self._stops = self._bits(stop_ids)
        eos = self._bits(each for each in eos_ids if 0 <= each < vocab_size)
        # A grammar ends at EOS, so there EOS can be ignored only by never drawing it.
        self._ignored = eos if ignore_eos and grammar else 0
        self._ends = self._stops | (0 if ignore_eos else eos)
        self._after: dict[tuple[int, ...], list[int]] = {}
        for *prefix, last in bad_words:
            self._after.setdefault(tuple(prefix), []).append(last)
        allowed = self._everything if allowed_ids is None else self._bits(allowed_ids)
        self._always = allowed & ~self._bits(self._after.pop((), ()))
        self._prefix_lengths = sorted({len(prefix) for prefix in self._after})
        self._is_plain = self._always == self._everything and not self._ignored
        self._always_mask = self._always.to_bytes(self._size, "little")
        self.first_mask = self.mask([], 0, self.new_state())

    def new_state(self) -> GrammarState | None:
        return None if self.grammar is None else GrammarState(self.grammar)

    def has_lapsed(self, generated: int) -> bool:
        """Whether no token gets a mask once there are this many."""
        is_free = self._is_plain and self.grammar is None and not self._after
        return is_free and generated >= self._min_tokens

    def mask(
        self, token_ids: Sequence[int], start: int, state: GrammarState | None
    ) -> bytes | None:
        """For the token after the output `token_ids[start:]`. None allows all."""
        generated = len(token_ids) - start
        banned = [
            token
            for length in self._prefix_lengths
            if length <= generated
            for token in self._after.get(tuple(token_ids[-length:]), ())
        ]
        is_early = generated < self._min_tokens
        if not (banned or is_early):  # Most steps need no arithmetic on masks.
            if state is None and self._always:
                return None if self._is_plain else self._always_mask
            if state is not None and self._is_plain and not (self._stops and state.may_end()):
                return state.mask[: self._size]
        allowed = self._always & ~self._bits(banned)
        if state is not None:
            allowed &= int.from_bytes(state.mask, "little") | self._stops * state.may_end()
        going_on = allowed & ~self._ignored & ~(self._ends * is_early)
        if not allowed:
            raise GrammarError(
                f"no token is allowed after {generated} tokens: allowed_token_ids, bad_words and "
                "any grammar leave none between them"
            )
        return (going_on or allowed).to_bytes(self._size, "little")  # It ends if it cannot go on.

    def _bits(self, token_ids: Iterable[int]) -> int:
        mask = bytearray(self._size)
        for token in token_ids:
            mask[token // 8] |= 1 << token % 8
        return int.from_bytes(mask, "little")


class Lookahead:
    """Follows drafted tokens from where a completion stands, and leaves its state alone."""

    def __init__(
        self,
        constraints: Constraints,
        token_ids: list[int],
        start: int,
        state: GrammarState | None,
        mask: bytes | None,
        allowance: TimeAllowance | None,
    ) -> None:
        self._constraints, self._token_ids, self._start = constraints, token_ids, start
        self._state, self._is_forked, self._allowance = state, False, allowance
        self.mask = mask  # for the next token

    def allows(self, token: int) -> bool:
        return self.mask is None or bool(self.mask[token // 8] >> token % 8 & 1)

    def push(self, token: int) -> bool:
        """Go past `token`, if it may come and another may follow. If not, this is spent."""
        state, allowance = self._state, self._allowance
        if not self.allows(token) or (state and state.mask_seconds > _SLOW_MASK_SECONDS):
            return False
        if allowance and allowance.draft_seconds < 0:
            return False
        if not self._is_forked:
            self._token_ids, self._start = self._token_ids[self._start :], 0
            self._state = state = state and state.fork()
            self._is_forked = True
        self._token_ids.append(token)
        try:
            if state is not None:
                state.advance(self._token_ids, 0, seconds=0)
                if state.is_complete:
                    return False
            self.mask = self._constraints.mask(self._token_ids, 0, state)
        except GrammarError:  # The completion will say so itself, if it comes to that.
            return False
        finally:
            if state and allowance:  # A draft may lead to a slow mask that the answer never meets.
                allowance.draft_seconds -= state.mask_seconds
        return True
