"""The loop of generation. A step is: schedule, run, apply."""

import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from braze import settings
from braze.errors import StateError, StepMemoryError
from braze.llm.engine.runner import Runner
from braze.llm.engine.scheduler import Scheduler
from braze.llm.engine.sequence import Sequence
from braze.ops import checks
from braze.runtime.memory import is_out_of_memory
from braze.system.processes import at_fork

_RECHECK_SECONDS = 0.05
_NO_ROOM = (
    "the device ran out of memory during a step, so this request was ended. Free some there, or "
    "load the model with a smaller kv_cache_tokens (--kv-cache-tokens) or max_model_len"
)


class EngineStats(NamedTuple):
    running: int  # sequences that hold pages
    waiting: int
    cache_tokens: int
    cache_usage: float  # the share that sequences hold
    preemptions: int
    draft_tokens: int  # that steps have verified
    accepted_tokens: int  # of those


class Engine(ABC):
    """Has no thread of its own: whoever waits for a sequence steps for everyone.

    Any thread may add or cancel sequences at any time, and they join or leave at the next step.
    It keeps the settings that it was made under.
    """

    def __init__(self, schedulers: list[Scheduler]) -> None:
        self.schedulers = schedulers  # one for each replica of the model
        self.layer_shapes: dict[str, tuple[int, int]] = {}  # of those that take adapters
        self._settings = settings.current()
        self._stepping = threading.Lock()
        self._stepped = threading.Condition()
        self._in_step = False  # Still set after a step that was cut short.
        self._has_cancelled = False
        _engines.add(self)

    @property
    def queued(self) -> int:
        """How many sequences are running or waiting."""
        return sum(scheduler.queued for scheduler in self.schedulers)

    def stats(self) -> EngineStats:
        caches = [scheduler.cache for scheduler in self.schedulers]
        running = sum(cache.admitted for cache in caches)
        speculators = [each.speculator for each in self.schedulers if each.speculator]
        return EngineStats(
            running=running,
            waiting=max(self.queued - running, 0),
            cache_tokens=sum(cache.tokens for cache in caches),
            cache_usage=sum(cache.usage / len(caches) for cache in caches),
            preemptions=sum(scheduler.preemptions for scheduler in self.schedulers),
            draft_tokens=sum(each.drafted for each in speculators),
            accepted_tokens=sum(each.accepted for each in speculators),
        )

    @abstractmethod
    def add(self, sequences: Iterable[Sequence]) -> None:
        """Queue one request. Steps are shared fairly among requests, however many they hold."""

    @abstractmethod
    def close(self) -> None:
        """Let go of the weights and the KV cache."""

    @abstractmethod
    def check_open(self) -> None:
        """Raise if the engine was closed, or has failed for good."""

    @contextmanager
    def in_order(self) -> Iterator[None]:
        """For a thread that has the engine to itself: all that it adds is one growing request.

        So sequences run first come, first served, and in whole steps, as those of one call do.
        """
        for scheduler in self.schedulers:
            scheduler.is_in_order = True
        try:
            yield
        finally:
            for scheduler in self.schedulers:
                scheduler.is_in_order = False

    def cancel(self, sequences: Iterable[Sequence]) -> None:
        """End those that have not finished. The next step frees their pages."""
        for sequence in sequences:
            if not sequence.finish_reason:
                sequence.cancel()
                self._has_cancelled = True

    def step(self, *, offline: bool = False) -> None:
        """Advance the queue by a step, or wait for the step that another thread is taking.

        Steps are kept short, so that a new request can start soon. `offline` says that none is
        expected, which lets a request that is alone take whole steps.
        """
        if self._stepping.locked():
            # Locks are not fair: queueing for this one could outlast our own sequence.
            with self._stepped:
                self._stepped.wait(_RECHECK_SECONDS)
            return
        with self._stepping, settings.pinned(self._settings), torch.inference_mode():
            self.check_open()
            if self._in_step:  # Ctrl-C, an error or a fork cut the last one short.
                self._recover()
            self._in_step = True
            if self._has_cancelled:
                self._has_cancelled = False
                for scheduler in self.schedulers:
                    scheduler.sweep()
            try:
                self._advance(offline=offline)
            except Exception as error:
                if not (is_out_of_memory(error) and self._make_room()):
                    raise
                self._recover()
            self._in_step = False
        with self._stepped:
            self._stepped.notify_all()

    @abstractmethod
    def _advance(self, *, offline: bool) -> None: ...

    def _make_room(self) -> bool:
        """After a step that ran out of memory, end its costliest sequence, if it has any.

        So the others go on, and a lasting shortage ends them all in turn.
        """

        def cost(each: Sequence) -> tuple[int, ...]:
            # A drafter runs between the model's steps, for those that hold pages.
            is_running = each.cache.slot is not None
            return each.steps_in_flight, is_running, each.is_scoring, len(each.token_ids)

        queued = (each for scheduler in self.schedulers for each in scheduler.by_priority())
        victim = max((each for each in queued if not each.finish_reason), key=cost, default=None)
        if victim is not None:
            victim.fail(StepMemoryError(_NO_ROOM))
        return victim is not None

    def _recover(self) -> None:
        for scheduler in self.schedulers:
            scheduler.recover()

    def _after_fork(self) -> None:
        # A thread that held these does not exist in the child.
        self._stepping = threading.Lock()
        self._stepped = threading.Condition()


class LocalEngine(Engine):
    """Runs the whole model in this process."""

    def __init__(self, runner: Runner, scheduler: Scheduler) -> None:
        super().__init__([scheduler])
        self.scheduler, self.layer_shapes = scheduler, runner.layer_shapes
        self._runner: Runner | None = runner

    def add(self, sequences: Iterable[Sequence]) -> None:
        self.check_open()
        self.scheduler.add(list(sequences))

    def close(self) -> None:
        """A step under way finishes first."""
        self._runner = None
        if self.scheduler.speculator:
            self.scheduler.speculator.drafter = None

    def check_open(self) -> None:
        self._open_runner()

    def _open_runner(self) -> Runner:
        runner = self._runner
        if runner is None:
            raise StateError("this LLM has been closed")
        return runner

    def _make_room(self) -> bool:
        self._open_runner().drop_graphs()
        if (speculator := self.scheduler.speculator) and (drafter := speculator.drafter):
            drafter.drop_graphs()  # Or they would keep the pool that all graphs share.
        return super()._make_room()

    def _advance(self, *, offline: bool) -> None:
        runner, began = self._open_runner(), time.perf_counter()
        step = self.scheduler.schedule(offline=offline)
        if step.sequences:
            with checks.trusted_indices():
                result = runner.run(step.plan)
            self.scheduler.complete(step, result, time.perf_counter() - began)


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


def _after_fork() -> None:
    for engine in _engines:
        engine._after_fork()


at_fork(after_in_child=_after_fork)
