"""Grammars, compiled by llguidance for one vocabulary. Only this file runs its matchers."""

import json
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from braze.errors import GrammarError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_CACHED_GRAMMARS = 16
# Forcing would allow one tokenisation of fixed text, which `bad_words` may ban. It would also call
# back into Python, where Ctrl-C becomes a panic. One grammar of a list turns it off for all.
_NO_FORCING = {"name": "no_forcing", "lark_grammar": '%llguidance {"no_forcing": true}\nstart: ""'}


class Vocabulary(NamedTuple):
    tokens: list[bytes]  # for each of the model's ids; empty where the tokenizer has none
    control_ids: Collection[int]  # which a grammar allows only by naming them
    eos_ids: Collection[int]


class Grammar:
    """A compiled grammar at its start. It never changes, so requests and threads share it."""

    def __init__(self, start: "LLMatcher") -> None:
        self._start = start
        self.first_mask = start.compute_bitmask()
        self.may_be_empty = start.is_accepting()
        if start.is_error():
            raise GrammarError(f"the grammar cannot be enforced: {_reason(start)}")

    def matcher(self) -> "LLMatcher":
        return self._start.deep_copy()


class GrammarState:
    """Where one completion stands in a grammar.

    It follows from the completion's tokens alone. After an interrupt or a fork in the middle of
    `advance`, the next call starts again from them.
    """

    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar
        self._matcher: LLMatcher | None = None
        self._consumed = 0
        self.mask = grammar.first_mask  # a bit for each token, set if it may come next
        self.is_complete = False  # Nothing more can follow.

    def advance(self, token_ids: Sequence[int], start: int) -> None:
        """Catch up with the output, `token_ids[start:]`."""
        matcher, self._matcher = self._matcher, None
        if matcher is None:
            matcher, self._consumed = self._grammar.matcher(), 0
        for token in token_ids[start + self._consumed :]:
            matcher.consume_token(token)
        self.is_complete = matcher.is_stopped()
        if not self.is_complete:
            self.mask = matcher.compute_bitmask()
        if matcher.is_error():
            count = len(token_ids) - start
            raise GrammarError(f"the grammar failed after {count} tokens: {_reason(matcher)}")
        self._consumed, self._matcher = len(token_ids) - start, matcher

    def may_end(self) -> bool:
        return self._grammar.may_be_empty if self._matcher is None else self._matcher.is_accepting()


class Grammars:
    """Compiles grammars, and keeps the latest. llguidance is imported for the first."""

    def __init__(self, vocabulary: Callable[[], Vocabulary]) -> None:
        self._vocabulary = vocabulary
        self._tokenizer: LLTokenizer | None = None
        self.compile = lru_cache(_CACHED_GRAMMARS)(self._compile)

    def prepare(self) -> "LLTokenizer":
        if self._tokenizer is None:
            self._tokenizer = _index(self._vocabulary())
        return self._tokenizer

    def _compile(self, source: str) -> Grammar:
        """`source` is Lark, or llguidance's JSON list of grammars. Other threads run meanwhile."""
        from llguidance import LLMatcher, LLParserLimits

        is_list = source.lstrip().startswith("{")
        fields = json.loads(source) if is_list else {"grammars": [{"lark_grammar": source}]}
        fields["grammars"].append(_NO_FORCING)
        limits = LLParserLimits(verbose_errors=False)
        return Grammar(LLMatcher(self.prepare(), json.dumps(fields), log_level=0, limits=limits))


class _Tokens:
    """What llguidance's `TokenizerWrapper` reads."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.tokens, self.special_token_ids = vocabulary.tokens, list(vocabulary.control_ids)
        self.eos_token_id = min(vocabulary.eos_ids, default=None)  # With None, it adds an id.

    def __call__(self, text: str) -> list[int]:
        raise NotImplementedError("only forcing tokenises text")


def _index(vocabulary: Vocabulary) -> "LLTokenizer":
    from llguidance import LLTokenizer, TokenizerWrapper

    wrapper = TokenizerWrapper(_Tokens(vocabulary))
    return LLTokenizer(wrapper, eos_token=sorted(vocabulary.eos_ids) or None)


def _reason(matcher: "LLMatcher") -> str:
    message = " ".join(matcher.get_error().removesuffix("<non-verbose/>").split())
    return "no token can come next" if message.startswith("NoExtension") else message[:500]
