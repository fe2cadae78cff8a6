"""Grammars, compiled by llguidance for one vocabulary. Only this file runs its matchers."""

import copy
import json
import math
import re
import threading
import time
import weakref
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from braze.errors import BusyError, GrammarError
from braze.llm.sampling import trial
from braze.system.processes import at_fork

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_LEXER_STATES, _STATE_BYTES = 50_000, 2048  # of one grammar
_FIRST_LEXER_STATES = 5_000  # A server sets aside room for the rest only once these are used.
_SHARED_BYTES = 4 << 30  # for all of a server's grammars
# llguidance does not tell a grammar's size. One that compiles within these limits takes little.
_SMALL_LIMITS, _SMALL_BYTES = {"max_grammar_size": 10_000, "initial_lexer_fuel": 100_000}, 4 << 20
_PAST_A_LIMIT = re.compile("too big|too large|too many|fuel|lexer error", re.IGNORECASE)
_BYTES_PER_CHARACTER = 150  # the least that a long source counts for
_LARGE_BYTES = 32 << 20  # Such a grammar is slow to compile again, so it starts with a whole lexer.
_STEP_ITEMS = 1_000_000  # Its default fails on an object with a few hundred optional properties.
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

    def __init__(self, owner: "Grammars", source: str, tried_bytes: int | None) -> None:
        self._owner, self._source = owner, source
        self._limits = _SMALL_LIMITS if tried_bytes is None else {}
        self._bytes = max(tried_bytes or 0, _SMALL_BYTES, _BYTES_PER_CHARACTER * len(source))
        starts_small = owner.is_shared and self._bytes < _LARGE_BYTES
        self._set_aside(_FIRST_LEXER_STATES if starts_small else _LEXER_STATES)
        start = self._compile()
        self.first_mask = start.compute_bitmask()
        if starts_small and start.is_error() and _PAST_A_LIMIT.search(start.get_error()):
            self._set_aside(_LEXER_STATES)
            start = self._compile()
            self.first_mask = start.compute_bitmask()
        self.may_be_empty = start.is_accepting()
        if start.is_error():
            owner.reserve(self, 0)  # A traceback may keep this object.
            raise GrammarError(f"the grammar cannot be enforced: {_reason(start)}")
        self.start: LLMatcher | None = start
        _grammars.add(self)

    def matcher(self) -> "LLMatcher":
        start = self.start  # Another thread may change it.
        if start is None:
            with suppress(BusyError):  # An empty lexer of the same size may well do.
                self._set_aside(_LEXER_STATES)
            start = self.start = self._compile()
        return start.deep_copy()

    def _set_aside(self, states: int) -> None:
        self._owner.reserve(self, self._bytes + states * _STATE_BYTES)
        self._states = states

    def _compile(self) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(
            step_max_items=_STEP_ITEMS,
            max_lexer_states=self._states,
            verbose_errors=False,
            max_grammar_size=self._limits.get("max_grammar_size"),
            initial_lexer_fuel=self._limits.get("initial_lexer_fuel"),
        )
        tokenizer, began = self._owner.index()[0], time.thread_time()
        matcher = LLMatcher(tokenizer, self._source, log_level=0, limits=limits)
        self.compile_seconds = time.thread_time() - began
        return matcher


class GrammarState:
    """Where one completion stands in a grammar.

    It follows from the completion's tokens alone. After an interrupt in the middle of `advance`,
    or once the grammar has been compiled again, the next call starts again from them.
    """

    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar
        self._matcher: LLMatcher | None = None
        self._origin: LLMatcher | None = None  # of which that is a copy
        self._consumed = 0
        self.mask = grammar.first_mask  # a bit for each token, set if it may come next
        self.is_complete = False  # Nothing more can follow.
        self.mask_seconds = 0.0  # what the latest `advance` took

    def fork(self) -> "GrammarState":
        other = copy.copy(self)
        other._matcher = None if self._matcher is None else self._matcher.deep_copy()
        return other

    def advance(self, token_ids: Sequence[int], start: int, seconds: float = math.inf) -> None:
        """Catch up with the output, `token_ids[start:]`. Compiling again may take `seconds`."""
        grammar, began = self._grammar, time.thread_time()
        for _ in range(2):  # Other completions may have filled the lexer.
            if grammar.start is None and grammar.compile_seconds > seconds:
                failure = "its lexer is full, and compiling it again would stall other requests"
                break
            if not (failure := self._follow(token_ids, start) or "") or grammar.start is not None:
                break
        self.mask_seconds = time.thread_time() - began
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
        # Whether clients need protecting from one another. Offline, a batch may be of any size,
        # and ranks that each follow a grammar must all end it alike.
        self.is_shared = False
        self._reserved: weakref.WeakKeyDictionary[Grammar, int] = weakref.WeakKeyDictionary()
        self._reserving = threading.Lock()

    def reserve(self, grammar: Grammar, size: int) -> None:
        """Count `size` bytes for `grammar`, for as long as anything refers to it."""
        if not self.is_shared:
            return
        with self._reserving:
            if sum(self._reserved.values()) - self._reserved.get(grammar, 0) + size > _SHARED_BYTES:
                raise BusyError(
                    f"there is no room for another grammar: those in use may take "
                    f"{_SHARED_BYTES >> 20:,} MiB together; try again shortly"
                )
            self._reserved[grammar] = size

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
        if trial.is_small(source):
            try:
                return Grammar(self, _without_forcing(source), None)
            except GrammarError as error:
                if not _PAST_A_LIMIT.search(str(error)):
                    raise
        tokenizer, control_tokens = self.index()
        try:
            size = trial.run([source], tokenizer.vocab_size, control_tokens)
        except trial.Failure as reason:
            raise GrammarError(f"the grammar cannot be enforced: {reason}") from None
        return Grammar(self, _without_forcing(source), size)


def _without_forcing(source: str) -> str:
    is_list = source.lstrip().startswith("{")
    fields = json.loads(source) if is_list else {"grammars": [{"lark_grammar": source}]}
    fields["grammars"].append(_NO_FORCING)
    return json.dumps(fields)


def _reason(matcher: "LLMatcher") -> str:
    message = " ".join(matcher.get_error().removesuffix("<non-verbose/>").split())
    return next((ours for start, ours in _REASONS.items() if start in message), message[:500])


_grammars: weakref.WeakSet[Grammar] = weakref.WeakSet()


def _after_fork() -> None:
    for grammar in _grammars:
        grammar.start = None


at_fork(after_in_child=_after_fork)
