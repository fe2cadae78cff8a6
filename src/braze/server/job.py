"""One request's sequences, and what passes from the engine's thread to its handler."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable

from braze.llm import Request
from braze.server.errors import ApiError
from braze.server.events import End, Event, Logprobs, Text, Usage


class Job:
    def __init__(
        self, requests: list[Request], token_bytes: Callable[[int], bytes], *, streams: bool
    ) -> None:
        self.sequences = [sequence for request in requests for sequence in request.sequences]
        self.streams = streams
        self.has_logprobs = self.sequences[0].params.logprobs is not None
        self.arrival = time.monotonic()
        self.generated = 0  # over all choices, as of the last `collect`
        self.error: ApiError | None = None  # why the engine's thread has given it up
        self._first_choices = [request.sequences[0] for request in requests]
        self._token_bytes = token_bytes
        # For each unfinished choice, the characters and tokens that it has reported.
        self._reported = dict.fromkeys(range(len(self.sequences)), (0, 0))
        self._inbox: asyncio.Queue[list[Event] | Exception] = asyncio.Queue()

    @property
    def is_done(self) -> bool:
        return not self._reported

    def collect(self, *, is_due: bool) -> list[Event]:
        """On the engine's thread, between steps.

        Choices report as they end. Streams also report their first token, and then when due.
        """
        events: list[Event] = []
        is_due = self.streams and (is_due or not self.generated)
        self.generated = sum(sequence.generated for sequence in self.sequences)
        for choice, (characters, tokens) in list(self._reported.items()):
            sequence = self.sequences[choice]
            finish_reason = sequence.finish_reason
            if not finish_reason and (not is_due or sequence.generated == tokens):
                continue
            text = sequence.text(characters)
            if not finish_reason and not text:
                continue
            # While text is held back, so are logprobs, which would give it away.
            stop = sequence.generated if finish_reason or not sequence.holds_text() else tokens
            logprobs = Logprobs(sequence, tokens, stop, self._token_bytes)
            events.append(Text(choice, text, logprobs if self.has_logprobs else None))
            self._reported[choice] = characters + len(text), stop
            if finish_reason:
                events.append(End(choice, finish_reason))
                del self._reported[choice]
            if sequence.error is not None:
                self.error = self.error or ApiError.of(sequence.error)
        if self.is_done:
            events.append(self.usage())
        return events

    def usage(self) -> Usage:
        return Usage(
            sum(sequence.prompt_length for sequence in self._first_choices),
            sum(sequence.cached_tokens or 0 for sequence in self._first_choices),
            self.generated,
        )

    def deliver(self, news: list[Event] | Exception) -> None:
        """On the event loop. An error does not wait for a slow client to read the rest."""
        while isinstance(news, Exception) and not self._inbox.empty():
            self._inbox.get_nowait()
        self._inbox.put_nowait(news)

    async def events(self) -> AsyncIterator[list[Event]]:
        """Ends after the `Usage`, or raises what was delivered."""
        while True:
            news = await self._inbox.get()
            if isinstance(news, Exception):
                try:
                    raise news
                finally:
                    del news  # Or the error and this frame would keep each other, and the job.
            yield news
            if isinstance(news[-1], Usage):
                return
