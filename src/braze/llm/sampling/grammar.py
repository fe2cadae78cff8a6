"""Grammars, compiled by llguidance for one vocabulary. Only this file runs its matchers."""

import json
import os
import time
import weakref
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from braze.errors import GrammarError
from braze.llm.sampling import trial

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_LEXER_STATES = 50_000  # of one grammar, at 1 to 2 kB each
_STEP_ITEMS = 1_000_000  # Its default fails on an object with a few hundred optional properties.
# A mask usually takes under a millisecond. In an ambiguous grammar, each takes longer.
_SECONDS_PER_TOKEN, _SPARE_SECONDS = 0.02, 1.0
# Forcing would allow one tokenisation of fixed text, which `bad_words` may ban. It would also call
# back into Python, where Ctrl-C becomes a panic. One grammar of a list turns it off for all.
_NO_FORCING = {"name": "no_forcing", "lark_grammar": '%llguidance {"no_forcing": true}\nstart: ""'}


# Where llguidance's own words would not help our caller.
_REASONS = {
    "NoExtension": "no token can come next",
    "coerce_one_of": "the branches of a 'oneOf' may overlap; use 'anyOf', or tag each",
    "circular references with sibling": "a '$ref' that leads back to itself has keywords beside it",
}


class Vocabulary(NamedTuple):
    tokens: list[bytes]  # for each of the model's ids; empty where the tokenizer has none
    control_ids: Collection[int]  # which a grammar allows only by naming them
    eos_ids: Collection[int]


class Grammar:
    """A compiled grammar, which requests and threads share.

    Copies of `start` share one lexer, which builds its states as they are needed, under a lock.
    If it passes a limit, all copies fail; after a fork, its lock may be held. Then `start` is None,
    and the next `matcher` compiles the grammar again.
    """

    def __init__(self, compile: "Callable[[], LLMatcher]", limits_time: bool) -> None:
        self._compile, self.limits_time = compile, limits_time
        start = compile()
        self.first_mask = start.compute_bitmask()
        self.may_be_empty = start.is_accepting()
        if start.is_error():
            raise GrammarError(f"the grammar cannot be enforced: {_reason(start)}")
        self.start: LLMatcher | None = start
        _grammars.add(self)

    def matcher(self) -> "LLMatcher":
        if self.start is None:
            self.start = self._compile()
        return self.start.deep_copy()


class GrammarState:
    """Where one completion stands in a grammar.

    It follows from the completion's tokens alone. After an interrupt in the middle of `advance`,
    or once the grammar has been compiled again, the next call starts again from them.
    """

    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar
        self._matcher: LLMatcher | None = None
        self._origin: LLMatcher | None = None  # of which that is a copy
        self._consumed, self._spare_seconds = 0, _SPARE_SECONDS
        self.mask = grammar.first_mask  # a bit for each token, set if it may come next
        self.is_complete = False  # Nothing more can follow.

    def advance(self, token_ids: Sequence[int], start: int) -> None:
        """Catch up with the output, `token_ids[start:]`."""
        is_timed = self._grammar.limits_time
        began = time.thread_time() if is_timed else 0.0
        failure = self._follow(token_ids, start)
        if failure and self._grammar.start is None:  # Other completions may have filled the lexer.
            failure = self._follow(token_ids, start)
        if is_timed:
            spare = self._spare_seconds + _SECONDS_PER_TOKEN - (time.thread_time() - began)
            self._spare_seconds = min(spare, _SPARE_SECONDS)
            if spare < 0:
                failure = f"it keeps taking over {_SECONDS_PER_TOKEN} s a token"
        if failure:
            count = len(token_ids) - start
            raise GrammarError(f"the grammar failed after {count} tokens: {failure}")

    def may_end(self) -> bool:
        return self._grammar.may_be_empty if self._matcher is None else self._matcher.is_accepting()

    def _follow(self, token_ids: Sequence[int], start: int) -> str | None:
        """Returns why it could not."""
        grammar = self._grammar
        matcher, self._matcher = self._matcher, None
        if matcher is None or self._origin is not grammar.start:
            matcher = grammar.matcher()
            self._origin, self._consumed = grammar.start, 0
        for token in token_ids[start + self._consumed :]:
            matcher.consume_token(token)
        self.is_complete = matcher.is_stopped()
        if not self.is_complete:
            self.mask = matcher.compute_bitmask()
        if matcher.is_error():
            if "lexer error" in matcher.get_error():
                grammar.start = None
            return _reason(matcher)
        self._consumed, self._matcher = len(token_ids) - start, matcher
        return None


class Grammars:
    """Compiles grammars. llguidance is imported for the first."""

    def __init__(self, vocabulary: Callable[[], Vocabulary]) -> None:
        self._vocabulary = vocabulary
        self._index: tuple[LLTokenizer, dict[int, str]] | None = None
        # Off unless asked for, since ranks that each follow a grammar must all end it alike.
        self.limits_time = False

    def index(self) -> "tuple[LLTokenizer, dict[int, str]]":
        """The vocabulary as llguidance's trie, and the text of each control token."""
        if self._index is None:
            from llguidance import LLTokenizer, TokenizerWrapper

            tokens, control_ids, eos_ids = self._vocabulary()
            wrapper = TokenizerWrapper(
                trial.Tokens(tokens, control_ids, min(eos_ids, default=None))
            )
            ids = (each for each in control_ids if each < len(tokens))
            texts = {each: tokens[each].decode(errors="replace") for each in ids}
            self._index = LLTokenizer(wrapper, eos_token=sorted(eos_ids) or None), texts
        return self._index

    def compile(self, source: str) -> Grammar:
        """`source` is Lark, or llguidance's JSON list of grammars. Other threads run meanwhile."""
        from llguidance import LLMatcher, LLParserLimits

        tokenizer, control_tokens = self.index()
        if reason := trial.failure([source], tokenizer.vocab_size, control_tokens):
            raise GrammarError(f"the grammar cannot be enforced: {reason}")
        is_list = source.lstrip().startswith("{")
        fields = json.loads(source) if is_list else {"grammars": [{"lark_grammar": source}]}
        fields["grammars"].append(_NO_FORCING)
        limits = LLParserLimits(
            step_max_items=_STEP_ITEMS, max_lexer_states=_LEXER_STATES, verbose_errors=False
        )
        compile = partial(LLMatcher, tokenizer, json.dumps(fields), log_level=0, limits=limits)
        return Grammar(compile, self.limits_time)


def _reason(matcher: "LLMatcher") -> str:
    message = " ".join(matcher.get_error().removesuffix("<non-verbose/>").split())
    return next((ours for start, ours in _REASONS.items() if start in message), message[:500])


_grammars: weakref.WeakSet[Grammar] = weakref.WeakSet()


def _after_fork() -> None:
    for grammar in _grammars:
        grammar.start = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
