"""A prompt and its completions, from the caller's side."""

import itertools
import operator
import random
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Self

from braze.errors import ArgumentError, ArgumentTypeError, BusyError
from braze.llm.deltas import Content, Delta
from braze.llm.engine.loop import Engine
from braze.llm.engine.sequence import Prompt, Sequence
from braze.llm.outputs import RequestOutput
from braze.llm.sampling.allowance import TimeAllowance
from braze.llm.sampling.constraints import Constraints
from braze.llm.sampling.grammar import Grammars
from braze.llm.sampling.params import SamplingParams
from braze.llm.sources.adapter import Adapter
from braze.llm.text.replies.tool_schema import SLOW_SECONDS
from braze.llm.text.tokenizer import Tokenizer

_CACHED_CONSTRAINTS = 16
_MAX_BAD_WORD_CHARACTERS = 100_000


def checked_token_ids(values: Any, vocab_size: int, name: str) -> list[int]:
    """`values` (a list, an array or a tensor) as plain integers within the vocabulary."""
    try:
        items: list[Any] = list(values.tolist() if hasattr(values, "tolist") else values)
        if bool in set(map(type, items)):  # To Python it is an integer, but nobody means a token.
            raise TypeError
        token_ids = list(map(operator.index, items))
    except TypeError:
        raise ArgumentTypeError(f"{name} must be a list of integers, not {values!r:.80}") from None
    for token in token_ids:
        if not 0 <= token < vocab_size:
            raise ArgumentError(
                f"token id {token} in {name} is outside the vocabulary (0 to {vocab_size - 1})"
            )
    return token_ids


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    sequences: list[Sequence]
    number: int

    def output(self) -> RequestOutput:
        first = self.sequences[0]
        is_scored = first.params.prompt_logprobs is not None
        return RequestOutput(
            prompt=self.prompt.text,
            prompt_token_ids=self.prompt.token_ids,
            outputs=[sequence.output() for sequence in self.sequences],
            num_cached_tokens=first.cached_tokens or 0,
            prompt_logprobs=[None, *first.prompt_logprobs[:]] if is_scored else None,
            request_id=str(self.number),
        )


class Requests:
    """Makes one model's requests, on any thread."""

    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, max_model_len: int, seed: int | None
    ) -> None:
        self._tokenizer, self._vocab_size, self._max_length = tokenizer, vocab_size, max_model_len
        self._seeds = None if seed is None else random.Random(str(seed))  # An int loses its sign.
        self._numbers = itertools.count(-1)  # The first is the warm-up.
        self.grammars = Grammars(partial(tokenizer.vocabulary, vocab_size))
        # Grammars take time and masks take memory, so requests with the same options share them.
        build = partial(_constraints, tokenizer, vocab_size, self.grammars)
        self._constraints = lru_cache(_CACHED_CONSTRAINTS)(build)

    def new(
        self, prompt: Prompt, params: SamplingParams, cache_salt: bytes, adapter: Adapter | None
    ) -> Request:
        """`params` become the request's own."""
        for name in ("stop_token_ids", "allowed_token_ids", "logit_bias"):
            checked_token_ids(getattr(params, name) or (), self._vocab_size, name)
        is_shared = self.grammars.is_shared
        for tool in prompt.reply.tools.values() if prompt.reply and is_shared else ():
            if tool.is_slow:
                raise tool.error(f"compiling it takes over {SLOW_SECONDS} s")
        grammar, constraints = self._grammar(prompt, params), None
        if grammar or params.allowed_token_ids or params.bad_words or params.min_tokens:
            ends = prompt.reply.end_ids if prompt.reply else ()
            lists = params.allowed_token_ids, params.bad_words, params.stop_token_ids, ends
            constraints = self._constraints_in_room(
                cache_salt,
                grammar,
                *(tuple(each or ()) for each in lists),
                params.min_tokens,
                params.ignore_eos,
            )
            if constraints.grammar and constraints.grammar.start is None:
                constraints.grammar.matcher()  # It compiles again here, and not between steps.
        if params.seed is None and self._seeds is not None:
            params.seed = self._seeds.getrandbits(64)
        new = partial(Sequence, prompt, params, self._tokenizer, self._max_length, adapter=adapter)
        allowance = TimeAllowance() if is_shared else None
        sequences = [
            new(index=index, cache_salt=cache_salt, constraints=constraints, allowance=allowance)
            for index in range(params.n)
        ]
        return Request(prompt, sequences, next(self._numbers))

    def _constraints_in_room(self, *options: Any) -> Constraints:
        with suppress(BusyError):
            return self._constraints(*options)
        self._constraints.cache_clear()  # Grammars that no request uses make way.
        return self._constraints(*options)

    def _grammar(self, prompt: Prompt, params: SamplingParams) -> str | None:
        answer = None if params.structured_outputs is None else params.structured_outputs.source
        return prompt.reply.grammar(answer) if prompt.reply else answer


def _constraints(
    tokenizer: Tokenizer,
    vocab_size: int,
    grammars: Grammars,
    _cache_salt: bytes,  # Only a key, so that timing cannot tell what another tenant has sent.
    grammar: str | None,
    allowed_ids: tuple[int, ...],
    bad_words: tuple[str, ...],
    stop_ids: tuple[int, ...],
    reply_end_ids: tuple[int, ...],
    min_tokens: int,
    ignore_eos: bool,
) -> Constraints:
    if sum(map(len, bad_words)) > _MAX_BAD_WORD_CHARACTERS:
        raise ArgumentError(f"bad_words may hold {_MAX_BAD_WORD_CHARACTERS:,} characters together")
    # A word has other tokens at the start of a text than after a space.
    bare = [word.lstrip() or word for word in bad_words]
    spellings = {*bare, *(f" {word}" for word in bare)}
    runs = (tokenizer.encode(each, add_special_tokens=False) for each in spellings)
    return Constraints(
        vocab_size,
        grammar=None if grammar is None else grammars.compile(grammar),
        allowed_ids=allowed_ids or None,
        bad_words=[run for run in runs if run and run[-1] < vocab_size],
        min_tokens=min_tokens,
        stop_ids=stop_ids,
        eos_ids=tokenizer.eos_ids.union(reply_end_ids),
        ignore_eos=ignore_eos,
    )


class Stream:
    """The text of one completion, piece by piece. Closing or dropping it ends the request."""

    def __init__(self, engine: Engine, request: Request) -> None:
        self._request = request
        self._pieces = _pieces(engine, request.sequences[0])

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        return next(each.text for each in self._pieces if isinstance(each, Content))

    def deltas(self) -> Iterator[Delta]:
        """The rest of the reply, with its reasoning and tool calls."""
        return self._pieces

    def close(self) -> None:
        self._pieces.close()

    def result(self) -> RequestOutput:
        """What `generate` would return, as far as the stream has come."""
        return self._request.output()


def _pieces(engine: Engine, sequence: Sequence) -> Generator[Delta, None, None]:
    cursor = 0
    try:
        engine.add([sequence])
        while True:
            # Read in this order, since another thread may finish the sequence in between.
            finished, (deltas, cursor) = sequence.finish_reason, sequence.deltas(cursor)
            if deltas:
                yield from deltas
            elif finished and sequence.error:
                raise sequence.error
            elif finished:
                return
            else:
                engine.step(offline=True)
    finally:
        engine.cancel([sequence])
