"""Token ids as text and logprobs, made only as they are read."""

import codecs
from collections import abc
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain

from braze.llm import Logprob, Tokenizer
from braze.server.events import Candidate, Position


def text_pieces(tokenizer: Tokenizer, token_ids: list[int]) -> Iterator[str]:
    """Special tokens included. One call for all the tokens would hold the GIL throughout."""
    pieces = map(tokenizer.bytes_after, chain([None], token_ids), token_ids)
    return codecs.iterdecode(pieces, "utf-8", "replace")


@dataclass(frozen=True)
class Positions:
    """`entries[i]` for each `i` in `span`, where it scores `token_ids[offset + i]`.

    A sequence only ever appends, so any thread may read them while it grows.
    """

    entries: abc.Sequence[Mapping[int, Logprob]]
    span: range
    token_ids: list[int]
    offset: int
    token_bytes: Callable[[int], bytes]

    def __iter__(self) -> Iterator[Position]:
        for index in self.span:
            ranked = sorted(self.entries[index].items(), key=lambda item: item[1].rank)
            candidates = {
                token: Candidate(token, self.token_bytes(token), entry.logprob, entry.rank)
                for token, entry in ranked
            }
            chosen = self.token_ids[self.offset + index]
            yield Position(candidates[chosen], list(candidates.values()))
