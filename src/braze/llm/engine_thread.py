"""The thread that steps an engine, so that an event loop never waits for the model."""

import queue
import threading
from abc import ABC, abstractmethod
from typing import Generic, Protocol, TypeVar

from braze.llm.engine.loop import Engine
from braze.llm.engine.sequence import Sequence


class Work(Protocol):
    sequences: list[Sequence]


Job = TypeVar("Job", bound=Work)


class EngineThread(ABC, Generic[Job]):
    """Steps while there is work, and otherwise sleeps. A subclass passes on what steps bring.

    Methods whose names begin with an underscore run on the thread, and the others on any.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._arrivals: queue.SimpleQueue[Job | None] = queue.SimpleQueue()  # None stops it.
        self._thread = threading.Thread(target=self._run, name="braze-engine", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Waits for the step under way."""
        self._arrivals.put(None)
        if threading.current_thread() is not self._thread:  # A finaliser runs on any thread.
            self._thread.join()

    def put(self, job: Job) -> None:
        self._arrivals.put(job)

    @abstractmethod
    def _report(self, jobs: list[Job]) -> None:
        """After each step. It removes those of `jobs` that are done."""

    @abstractmethod
    def _crashed(self, error: BaseException) -> None:
        """The thread is about to end, and no job will be reported again."""

    def _gather(self, first: Job) -> None:
        """An idle engine has got work. This may wait for more, to start it all in one step."""

    def _run(self) -> None:
        jobs: list[Job] = []
        try:
            while self._admit(jobs):
                self._engine.step()
                self._report(jobs)
        except BaseException as error:
            self._crashed(error)

    def _admit(self, jobs: list[Job]) -> bool:
        """Take in new jobs, waiting for one if there is no work. False means stop."""
        was_idle = not (jobs or self._engine.queued)
        while not (jobs or self._engine.queued) or not self._arrivals.empty():
            job = self._arrivals.get()
            if job is None:
                return False
            self._engine.add(job.sequences)  # In one call, so that they share one fair turn.
            jobs.append(job)
            if was_idle:
                self._gather(jobs[0])
        return True
