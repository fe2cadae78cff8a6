"""The thread that steps the engine, so that the event loop never waits for the model."""

import asyncio
import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from braze.errors import BrazeError
from braze.llm import Engine, EngineThread, Sequence
from braze.server import limits
from braze.server.errors import ApiError
from braze.server.events import Event, Usage
from braze.server.job import Job
from braze.server.metrics import Metrics
from braze.server.request_log import current_request

# Sending a chunk takes a core from the kernels, and then the whole team waits. So streams report
# together, after this long for each further sequence. One alone reports every token.
_SECONDS_PER_SEQUENCE = 0.004
_LONGEST_SILENCE = 0.1
# An idle engine waits this long at most for the rest of a burst, to prefill it in one step.
_GATHER_SECONDS = 0.03

_log = logging.getLogger(__name__)


class Driver(EngineThread[Job]):
    """Only its thread touches the scheduler. Other methods are for the event loop."""

    def __init__(self, engine: Engine, metrics: Metrics) -> None:
        super().__init__(engine)
        self._refusal: ApiError | None = None  # what every new job gets, once none can be run
        self._metrics = metrics
        self._awaited: set[Job] = set()  # by handlers
        self._last_report = 0.0
        self._expected = 0

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        super().start()

    def check(self) -> None:
        if self._refusal is None:
            try:
                self._engine.check_open()  # A rank can die while there is no work.
            except BrazeError as error:
                _log.error("the engine failed: %s", error)
                self._fail(f"the engine failed: {error!r}")
        if self._refusal is not None:
            raise ApiError.of(self._refusal)

    def abort(self, error: ApiError) -> None:
        """Jobs that are under way end with `error`, and new ones are refused with it."""
        self._refusal = error
        for job in self._awaited:
            job.deliver(error)

    @contextmanager
    def expecting(self) -> Iterator[None]:
        """A request is being checked, and will probably be submitted."""
        self._expected += 1
        try:
            yield
        finally:
            self._expected -= 1

    def submit(self, job: Job) -> None:
        self.check()
        if job.batch_tokens:
            held = sum(each.batch_tokens for each in self._awaited)
            if held + job.batch_tokens > limits.BATCH_BUDGET_TOKENS:
                message = (
                    f"batches may hold {limits.BATCH_BUDGET_TOKENS:,} prompt tokens together, and "
                    "others leave no room for this one now"
                )
                raise ApiError(429, message, code="batch_budget_full")
        self._awaited.add(job)
        self.put(job)

    async def complete(self, sequences: Iterable[Sequence]) -> Usage:
        """Run the sequences of one request, each with a prompt of its own, to their end."""
        job = Job([[sequence] for sequence in sequences])
        self.submit(job)
        try:
            await job.all_events()
        finally:
            self.release(job)
        return job.usage()

    def release(self, job: Job) -> None:
        """Nobody waits for `job` any more, so whatever is left of it is cancelled."""
        current_request().note_job(job)
        self._awaited.discard(job)
        self._engine.cancel(job.sequences)

    def _gather(self, first: Job) -> None:
        while self._expected and time.monotonic() < first.arrival + _GATHER_SECONDS:
            time.sleep(0.001)

    def _crashed(self, error: BaseException) -> None:
        _log.error("the engine failed", exc_info=error)
        self._loop.call_soon_threadsafe(self._fail, f"the engine failed: {error!r}")

    def _report(self, jobs: list[Job]) -> None:
        news: list[tuple[Job, list[Event] | ApiError]] = []
        now, others = time.monotonic(), max(self._engine.queued - 1, 0)
        silence = min(others * _SECONDS_PER_SEQUENCE, _LONGEST_SILENCE)
        if is_due := now >= self._last_report + silence:
            self._last_report = now
        self._enforce_answer_budget(jobs)
        for job in jobs:
            events = job.collect(is_due=is_due)
            if job.generated and job.first_token_time is None:
                job.first_token_time = now
                self._metrics.first_token.observe(now - job.arrival)
            if job.error is not None:
                self._engine.cancel(job.sequences)  # It fails as a whole, and alone.
                job.collect(is_due=False)
                news.append((job, ApiError.of(job.error)))
            elif events:
                news.append((job, events))
            if job.is_done:
                self._metrics.count_job(job)
        jobs[:] = [job for job in jobs if not job.is_done]
        if news:
            self._loop.call_soon_threadsafe(_deliver, news)

    def _enforce_answer_budget(self, jobs: list[Job]) -> None:
        """An answer takes memory until it is sent. Past the budget, the largest stops growing.

        Most answers end far short of `max_tokens`, so reserving that would refuse them for nothing.
        """
        held = sum(job.answer_tokens for job in list(self._awaited) if job.error is None)
        if jobs and held > limits.ANSWER_BUDGET_TOKENS:
            largest = max(jobs, key=lambda job: job.answer_tokens)
            if largest.answer_tokens > limits.SMALL_ANSWER_TOKENS:
                message = (
                    f"answers may hold {limits.ANSWER_BUDGET_TOKENS:,} tokens together, and this "
                    "was the largest when they passed that; lower n or max_tokens"
                )
                largest.error = ApiError(429, message, code="answer_budget_full")

    def _fail(self, reason: str) -> None:
        self.abort(ApiError(500, reason, code="engine_failed"))
        self._refusal = ApiError(503, reason, code="engine_failed")


def _deliver(news: list[tuple[Job, list[Event] | ApiError]]) -> None:
    for job, events in news:
        job.deliver(events)
