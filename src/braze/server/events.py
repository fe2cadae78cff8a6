"""What happens to a request as it is answered, in no wire format."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from braze.llm import FinishReason, Sequence


class Candidate(NamedTuple):
    token_id: int
    utf8: bytes  # It may be part of a character.
    logprob: float


class Position(NamedTuple):
    chosen: Candidate
    ranked: list[Candidate]  # The likeliest first. The chosen one is always among them.


class Logprobs:
    """Those of the generated tokens `start:stop`, built one position at a time as they are read.

    The sequence only ever appends, so any thread may read them while it grows.
    """

    def __init__(
        self, sequence: Sequence, start: int, stop: int, token_bytes: Callable[[int], bytes]
    ) -> None:
        self._sequence, self._span, self._token_bytes = sequence, range(start, stop), token_bytes

    def __iter__(self) -> Iterator[Position]:
        sequence = self._sequence
        for index in self._span:
            ranked = sorted(sequence.logprobs[index].items(), key=lambda item: item[1].rank)
            candidates = {
                token: Candidate(token, self._token_bytes(token), entry.logprob)
                for token, entry in ranked
            }
            chosen = sequence.token_ids[sequence.prompt_length + index]
            yield Position(candidates[chosen], list(candidates.values()))


class Text(NamedTuple):
    """What a choice has added. One that is not streamed has exactly one of these."""

    choice: int
    text: str
    logprobs: Iterable[Position] | None  # if they were asked for


class End(NamedTuple):
    """The last event of a choice."""

    choice: int
    finish_reason: FinishReason


class Usage(NamedTuple):
    """The last event of a request."""

    prompt_tokens: int
    cached_tokens: int  # of the prompts, from the prefix cache
    generated_tokens: int


Event = Text | End | Usage
