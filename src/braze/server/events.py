"""What happens to a request as it is answered, in no wire format."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from braze.llm import Delta, FinishReason


class Candidate(NamedTuple):
    token_id: int
    utf8: bytes  # It may be part of a character.
    logprob: float
    rank: int


class Position(NamedTuple):
    chosen: Candidate
    ranked: list[Candidate]  # The likeliest first. The chosen one is always among them.


class Echo(NamedTuple):
    """A choice's prompt. Its parts are made as they are read, on any thread."""

    text: Callable[[], str]
    first_token: bytes  # Nothing comes before it, so it has no logprob.
    logprobs: Iterable[Position] | None  # of the other tokens, if they were asked for


class Output(NamedTuple):
    """What a choice has added. One that is not streamed has exactly one of these."""

    choice: int
    deltas: list[Delta]
    logprobs: Iterable[Position] | None  # if they were asked for
    prompt: Echo | None = None  # in a choice's first, if it was asked for


class End(NamedTuple):
    """The last event of a choice."""

    choice: int
    finish_reason: FinishReason
    stop_reason: str | int | None  # the stop string or token that ended it


class Usage(NamedTuple):
    """The last event of a request."""

    prompt_tokens: int
    cached_tokens: int  # of the prompts, from the prefix cache
    generated_tokens: int
    reasoning_tokens: int = 0  # of the generated ones
    prompt_seconds: float = 0.0  # from being queued to the first token
    decode_seconds: float = 0.0  # from there to the last


Event = Output | End | Usage
