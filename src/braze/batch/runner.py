"""Feeds lines to the engine as it has room, through the server's wire formats."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from braze.batch.requests import CustomId, Line
from braze.batch.results import Result, one_line
from braze.errors import BrazeError
from braze.llm import LLM
from braze.server.catalog import Catalog
from braze.server.encoding import encode, json_fragments
from braze.server.errors import ApiError
from braze.server.events import Event
from braze.server.job import Job
from braze.server.preparation import Preparer
from braze.server.protocols.base import Query
from braze.server.protocols.routes import PROTOCOLS, QUERIES

# Lines are read until this much waits for each replica, which is more than any step can take.
_WAITING_SEQUENCES = 128
_WAITING_TOKENS = 32_768

Render = Callable[[list[Event]], Iterable[str]]


class _Started(NamedTuple):
    digest: str
    custom_id: CustomId | None
    job: Job
    render: Render


class Runner:
    """It has the engine to itself, and steps it on the calling thread."""

    def __init__(self, llm: LLM, catalog: Catalog) -> None:
        self._engine, self._name, self._preparer = llm.engine, catalog.name, Preparer(llm, catalog)
        self._protocols = {each.path: each for each in PROTOCOLS}
        self._queries = {each.path: each(llm, catalog) for each in QUERIES}
        self._running: list[_Started] = []
        self._waiting: deque[_Started] = deque()  # whose last sequence has not begun
        self._waiting_sequences = self._waiting_tokens = 0

    def run(self, lines: Iterable[Line], deliver: Callable[[list[Result]], None]) -> None:
        """`deliver` gets a result for each line as it finishes, and is called after every step."""
        engine, replicas = self._engine, len(self._engine.schedulers)
        try:
            with engine.in_order():
                for line in lines:
                    if result := self._start(line):
                        deliver([result])
                    while (
                        self._waiting_sequences >= _WAITING_SEQUENCES * replicas
                        or self._waiting_tokens >= _WAITING_TOKENS * replicas
                    ):
                        deliver(self._step())
                while self._running or self._waiting:
                    deliver(self._step())
        finally:
            for each in (*self._running, *self._waiting):
                engine.cancel(each.job.sequences)

    def _start(self, line: Line) -> Result | None:
        """The result of a line that needs no step."""
        if line.problem:
            return Result.of_bad(line)
        try:
            job, render = self._prepare(line)
        except Exception as error:  # Even a fault of ours must not stop the job at this line.
            self._engine.check_open()  # Then it is not the line that failed.
            return _failure(line.digest, line.custom_id, error)
        started = _Started(line.digest, line.custom_id, job, render)
        if not job.sequences:
            return _result(started)
        self._engine.add(job.sequences)
        self._waiting.append(started)
        self._count_waiting(job, 1)
        return None

    def _prepare(self, line: Line) -> tuple[Job, Render]:
        if query := self._queries.get(line.url):
            prepared = query.prepare(line.body, None)
            job = Job([[sequence] for sequence in query.sequences(prepared)])
            return job, partial(_answer, query, prepared, job)
        protocol = self._protocols[line.url](self._name)
        return self._preparer.prepare(protocol, None, line.body | {"stream": None}), protocol.render

    def _step(self) -> list[Result]:
        self._engine.step(offline=True)
        for _ in range(len(self._waiting)):  # An encoder, or another replica, may take any first.
            last = (each := self._waiting.popleft()).job.sequences[-1]
            if last.cached_tokens is None and not last.finish_reason:
                self._waiting.append(each)
            else:
                self._running.append(each)
                self._count_waiting(each.job, -1)
        results, running = [], []
        for each in self._running:
            if all(sequence.finish_reason for sequence in reversed(each.job.sequences)):
                results.append(_result(each))
            else:
                running.append(each)
        self._running = running
        return results

    def _count_waiting(self, job: Job, sign: int) -> None:
        self._waiting_sequences += sign * len(job.sequences)
        self._waiting_tokens += sign * sum(each.prompt_length for each in job.sequences)


def _answer(query: Query[Any], prepared: object, job: Job, _: list[Event]) -> Iterator[str]:
    return json_fragments(query.answer(prepared, job.usage()))


def _result(started: _Started) -> Result:
    digest, custom_id, job, render = started
    events = job.collect(is_due=True)
    if job.error is not None:
        return _failure(digest, custom_id, job.error)
    try:
        body = one_line(render(events))
    except Exception as error:  # Or every run would stop at this line.
        return _failure(digest, custom_id, error)
    usage = job.usage()
    tokens = usage.generated_tokens or usage.prompt_tokens
    return Result(digest, custom_id, 200, body, tokens=tokens)


def _failure(digest: str, custom_id: CustomId | None, error: Exception) -> Result:
    if isinstance(error, ApiError | BrazeError):
        refusal = ApiError.of(error)
    else:
        refusal = ApiError(500, f"Braze failed on this request: {error!r:.400}")
    body = refusal.body()
    summary = {"code": refusal.code or body["error"]["type"], "message": str(refusal)}
    return Result(digest, custom_id, refusal.status, encode(body), summary)
