"""One request's sequences, and what passes from the engine's thread to its handler."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from braze.llm import Sequence
from braze.server import limits
from braze.server.errors import ApiError
from braze.server.events import Echo, End, Event, Output, Usage
from braze.server.tokens import Positions


class Job:
    """Its only event is the `Usage`, once every sequence has ended."""

    def __init__(self, prompts: list[list[Sequence]]) -> None:
        """`prompts` has the sequences of each prompt."""
        self.sequences = [sequence for sequences in prompts for sequence in sequences]
        self.arrival = time.monotonic()
        self.first_token_time: float | None = None
        self.generated = 0  # over all choices, as of the last `collect`
        self.answer_tokens = 0  # those, and the prompt tokens that have logprobs
        self.error: ApiError | None = None  # why the engine's thread has given it up
        is_batch = len(self.sequences) > limits.MAX_CHOICES
        self.batch_tokens = sum(map(batch_tokens, self.sequences)) if is_batch else 0
        check_batch(len(self.sequences), self.batch_tokens)
        self._first_choices = [sequences[0] for sequences in prompts]
        self._unfinished = set(range(len(self.sequences)))
        # Most of a batch is waiting or has ended, and costs a step nothing.
        self._changed: deque[int] = deque()
        self._begun: dict[int, Sequence] = {}  # those of the unfinished that have changed
        self._ended_generated = self._ended_scored = 0  # the tokens of those that have ended
        for choice, sequence in enumerate(self.sequences):
            sequence.on_change = partial(self._changed.append, choice)
        self._inbox: asyncio.Queue[list[Event] | ApiError] = asyncio.Queue()

    @property
    def is_done(self) -> bool:
        return not self._unfinished

    def collect(self, *, is_due: bool) -> list[Event]:
        """On the engine's thread, between steps."""
        events: list[Event] = []
        is_due = is_due or not self.generated
        while self._changed:
            if (choice := self._changed.popleft()) in self._unfinished:
                self._begun[choice] = self.sequences[choice]
        begun = self._begun.values()
        self.generated = self._ended_generated + sum(each.generated for each in begun)
        scored = self._ended_scored + sum(len(each.prompt_logprobs) for each in begun)
        self.answer_tokens = self.generated + scored
        for choice, sequence in list(self._begun.items()):
            has_ended = self._has_ended(choice)  # Read once: any thread may cancel.
            if has_ended or is_due:
                events += self._news(choice, has_ended=has_ended)
            if has_ended:
                self._unfinished.remove(choice)
                del self._begun[choice]
                self._ended_generated += sequence.generated
                self._ended_scored += len(sequence.prompt_logprobs)
            if sequence.error is not None:
                self.error = self.error or ApiError.of(sequence.error)
        if self.is_done:
            events.append(self.usage())
        return events

    def usage(self) -> Usage:
        now = time.monotonic()
        first_token_time = self.first_token_time or now
        return Usage(
            sum(sequence.prompt_length for sequence in self._first_choices),
            sum(sequence.cached_tokens or 0 for sequence in self._first_choices),
            self.generated,
            sum(sequence.reasoning_tokens for sequence in self.sequences),
            first_token_time - self.arrival,
            now - first_token_time,
        )

    def deliver(self, news: list[Event] | ApiError) -> None:
        """On the event loop. An error does not wait for a slow client to read the rest."""
        while isinstance(news, ApiError) and not self._inbox.empty():
            self._inbox.get_nowait()
        self._inbox.put_nowait(news)

    async def next_events(self) -> list[Event]:
        """The last ones end with the `Usage`. Raises if the job has failed."""
        news = await self._inbox.get()
        if isinstance(news, ApiError):
            raise ApiError.of(news)  # A copy, or it and this frame would keep each other.
        return news

    async def all_events(self) -> list[Event]:
        events = await self.next_events()
        while not isinstance(events[-1], Usage):
            events += await self.next_events()
        return events

    def _has_ended(self, choice: int) -> bool:
        return self.sequences[choice].finish_reason is not None

    def _news(self, choice: int, *, has_ended: bool) -> list[Event]:
        return []


def batch_tokens(sequence: Sequence) -> int:
    """What a sequence takes of the budget for batches."""
    params = sequence.params
    lists = params.logit_bias, params.allowed_token_ids, params.bad_words
    listed = sum(len(each or ()) for each in lists) * limits.LISTED_COST_TOKENS
    return max(sequence.prompt_length, limits.SEQUENCE_COST_TOKENS) + listed


def check_batch(sequences: int, tokens: int) -> None:
    """Refuses a batch that would not fit its budget even alone."""
    if sequences > limits.MAX_CHOICES and tokens > limits.BATCH_BUDGET_TOKENS:
        message = f"a batch may hold {limits.BATCH_BUDGET_TOKENS:,} prompt tokens; send fewer"
        raise ApiError(400, message, code="batch_too_large")


class ReplyJob(Job):
    """Choices report as they end. Streams also report their first token, and then when due."""

    def __init__(
        self,
        prompts: list[list[Sequence]],
        echoes: list[Echo | None],
        token_bytes: Callable[[int], bytes],
        *,
        streams: bool,
        scores_only: bool,
    ) -> None:
        """`echoes` has one for each choice."""
        super().__init__(prompts)
        self.streams, self._scores_only = streams, scores_only
        self._has_logprobs = self.sequences[0].params.logprobs is not None
        self._has_echoes = any(echoes)
        self._echoes, self._token_bytes = echoes, token_bytes
        self._reported = [(0, 0)] * len(self.sequences)  # The cursor, and the tokens.

    @property
    def is_slow_to_render(self) -> bool:
        return self._has_logprobs or self._has_echoes or self.generated > limits.SMALL_ANSWER_TOKENS

    def usage(self) -> Usage:
        usage = super().usage()
        return usage._replace(generated_tokens=0) if self._scores_only else usage

    def _has_ended(self, choice: int) -> bool:
        return super()._has_ended(choice) and self._is_prompt_ready(choice)

    def _is_prompt_ready(self, choice: int) -> bool:
        """A prompt's logprobs come from its first choice, which the others may overtake."""
        if self._echoes[choice] is None:
            return True
        first = self.sequences[choice - self.sequences[choice].index]
        return bool(first.generated or first.finish_reason)

    def _news(self, choice: int, *, has_ended: bool) -> list[Event]:
        sequence, (cursor, tokens) = self.sequences[choice], self._reported[choice]
        if not has_ended:
            has_grown = self.streams and sequence.generated > tokens and not sequence.finish_reason
            if not (has_grown and self._is_prompt_ready(choice)):
                return []
        elif self._scores_only:
            nothing = Output(choice, [], () if self._has_logprobs else None, self._echoes[choice])
            return [nothing, End(choice, "length", None)]
        deltas, cursor = sequence.deltas(cursor)
        # While text is held back, so are logprobs, which would give it away.
        is_held = not has_ended and (not deltas or sequence.holds_text())
        stop = tokens if is_held else sequence.generated
        self._reported[choice] = cursor, stop
        if not (has_ended or deltas):
            return []
        scored = sequence.logprobs, range(tokens, stop), sequence.token_ids, sequence.prompt_length
        logprobs = Positions(*scored, self._token_bytes) if self._has_logprobs else None
        events: list[Event] = [Output(choice, deltas, logprobs, self._echoes[choice])]
        self._echoes[choice] = None
        if has_ended and sequence.finish_reason:
            events.append(End(choice, sequence.finish_reason, sequence.stop_reason))
        return events
