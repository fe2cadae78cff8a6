"""One request's sequences, and what passes from the engine's thread to its handler."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import NamedTuple

from braze.llm.outputs import FinishReason, Logprob
from braze.llm.request import Request


class Scored(NamedTuple):
    token: int
    logprobs: dict[int, Logprob]


class Delta(NamedTuple):
    """What one choice has added since it last reported."""

    choice: int
    text: str
    scored: list[Scored]
    finish_reason: FinishReason | None


class Job:
    def __init__(self, requests: list[Request], *, streams: bool) -> None:
        self.requests = requests
        self.sequences = [sequence for request in requests for sequence in request.sequences]
        self.arrival = time.monotonic()
        self.has_begun = False
        self._streams = streams
        # For each unfinished choice, the characters and tokens that it has reported.
        self._reported = dict.fromkeys(range(len(self.sequences)), (0, 0))
        self._inbox: asyncio.Queue[list[Delta] | Exception] = asyncio.Queue()

    @property
    def is_done(self) -> bool:
        return not self._reported

    def collect(self, *, is_due: bool) -> list[Delta]:
        """On the engine's thread, between steps. Choices report as they end, and streams if due."""
        deltas, is_due = [], is_due and self._streams
        for choice, (characters, tokens) in list(self._reported.items()):
            sequence = self.sequences[choice]
            finish_reason = sequence.finish_reason
            if not finish_reason and (not is_due or sequence.generated == tokens):
                continue
            text = sequence.text()
            if not finish_reason and len(text) == characters:
                continue
            # While text is held back, so are logprobs, which would give it away.
            stop = sequence.generated if finish_reason or not sequence.holds_text() else tokens
            ids = sequence.token_ids[
                sequence.prompt_length + tokens : sequence.prompt_length + stop
            ]
            scored = list(map(Scored, ids, sequence.logprobs[tokens:stop]))
            deltas.append(Delta(choice, text[characters:], scored, finish_reason))
            self._reported[choice] = len(text), stop
            if finish_reason:
                del self._reported[choice]
        return deltas

    def deliver(self, news: list[Delta] | Exception) -> None:
        """On the event loop."""
        self._inbox.put_nowait(news)

    async def deltas(self) -> AsyncIterator[list[Delta]]:
        """Ends when every choice has finished, or raises what was delivered."""
        unfinished = len(self.sequences)
        while unfinished:
            news = await self._inbox.get()
            if isinstance(news, Exception):
                raise news
            unfinished -= sum(delta.finish_reason is not None for delta in news)
            yield news

    def usage(self) -> tuple[int, int, int]:
        """Tokens in the prompts, those of them that were cached, and tokens generated."""
        firsts = [request.sequences[0] for request in self.requests]
        return (
            sum(sequence.prompt_length for sequence in firsts),
            sum(sequence.cached_tokens or 0 for sequence in firsts),
            sum(sequence.generated for sequence in self.sequences),
        )
