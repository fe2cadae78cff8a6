"""The loop of generation: schedule, run, record the new tokens."""

import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import NamedTuple

import torch

from braze import settings
from braze.errors import StateError
from braze.llm.kv_cache import PAGE_SIZE
from braze.llm.runner import Runner
from braze.llm.sampler import top_logprobs
from braze.llm.scheduler import Chunk, Scheduler
from braze.llm.sequence import Sequence
from braze.llm.text.tokenizer import Tokenizer
from braze.ops import checks

_RECHECK_SECONDS = 0.05


class EngineStats(NamedTuple):
    running: int  # sequences that hold pages
    waiting: int
    cache_tokens: int
    cache_usage: float  # the share that sequences hold
    preemptions: int


class Engine(ABC):
    """Has no thread of its own: whoever waits for a sequence steps for everyone.

    Any thread may add or cancel sequences at any time, and they join or leave at the next step.
    It keeps the settings that it was made under.
    """

    def __init__(self, schedulers: list[Scheduler], tokenizer: Tokenizer) -> None:
        self.schedulers = schedulers  # one for each replica of the model
        self._tokenizer = tokenizer
        self._settings = settings.current()
        self._stepping = threading.Lock()
        self._stepped = threading.Condition()
        self._in_step = False  # Still set after a step that was cut short.
        self._has_cancelled = False
        _engines.add(self)

    @property
    def queued(self) -> int:
        """How many sequences are running or waiting."""
        return sum(len(scheduler.queue) for scheduler in self.schedulers)

    def stats(self) -> EngineStats:
        schedulers = self.schedulers
        sequences = [sequence for each in schedulers for sequence in list(each.queue)]
        size = sum(each.pool.size for each in schedulers)
        free = sum(each.pool.free for each in schedulers)
        running = sum(bool(sequence.pages) for sequence in sequences)
        preemptions = sum(each.preemptions for each in schedulers)
        waiting = len(sequences) - running
        return EngineStats(running, waiting, size * PAGE_SIZE, 1 - free / size, preemptions)

    @abstractmethod
    def add(self, sequences: Iterable[Sequence]) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """Let go of the weights and the KV cache."""

    @abstractmethod
    def check_open(self) -> None:
        """Raise if the engine was closed, or has failed for good."""

    def cancel(self, sequences: Iterable[Sequence]) -> None:
        """End those that have not finished. The next step frees their pages."""
        for sequence in sequences:
            if not sequence.finish_reason:
                sequence.cancel()
                self._has_cancelled = True

    def step(self) -> None:
        """Advance the queue by a step, or wait for the step that another thread is taking."""
        if self._stepping.locked():
            # Locks are not fair: queueing for this one could outlast our own sequence.
            with self._stepped:
                self._stepped.wait(_RECHECK_SECONDS)
            return
        with self._stepping, settings.pinned(self._settings), torch.inference_mode():
            self.check_open()
            if self._in_step:
                self._recover()
            self._in_step = True
            if self._has_cancelled:
                self._has_cancelled = False
                for scheduler in self.schedulers:
                    scheduler.sweep()
            self._advance()
            self._in_step = False
        with self._stepped:
            self._stepped.notify_all()

    @abstractmethod
    def _advance(self) -> None: ...

    def _append(self, sequence: Sequence, token: int, logits: torch.Tensor | None) -> None:
        """`logits` are those that gave `token`, if the sequence wants log-probabilities."""
        count = sequence.params.logprobs
        if count is not None and logits is not None:
            logprobs = top_logprobs(logits, token, count, self._tokenizer)
            # Replaces the entry of a step that was interrupted before it added the token.
            sequence.logprobs[sequence.generated :] = [logprobs]
        sequence.token_ids.append(token)
        sequence.settle()

    def _recover(self) -> None:
        """Ctrl-C or a fork can cut a step short anywhere. The tokens survive; redo the rest."""
        for scheduler in self.schedulers:
            sequences = list(scheduler.queue)
            scheduler.pool.release_all(sequences)
            for sequence in sequences:
                sequence.settle()

    def _after_fork(self) -> None:
        # A thread that held these does not exist in the child.
        self._stepping = threading.Lock()
        self._stepped = threading.Condition()


class LocalEngine(Engine):
    """Runs the whole model in this process."""

    def __init__(self, runner: Runner, scheduler: Scheduler, tokenizer: Tokenizer) -> None:
        super().__init__([scheduler], tokenizer)
        self.scheduler = scheduler
        self._runner: Runner | None = runner

    def add(self, sequences: Iterable[Sequence]) -> None:
        self.check_open()
        self.scheduler.queue.extend(sequences)

    def close(self) -> None:
        """A step under way finishes first."""
        self._runner = None

    def check_open(self) -> None:
        self._open_runner()

    def _open_runner(self) -> Runner:
        runner = self._runner
        if runner is None:
            raise StateError("this LLM has been closed")
        return runner

    def _advance(self) -> None:
        with checks.vouched():
            self._compute(self._open_runner(), self.scheduler.schedule())

    def _compute(self, runner: Runner, chunks: list[Chunk]) -> None:
        generating = []
        for chunk in chunks:
            sequence, start, end = chunk
            if sequence.prompt_logits is None:
                generating.append(chunk)
                continue
            runner.score(chunk, sequence.prompt_logits[start:end])
            if end == sequence.prompt_length:
                sequence.finish_reason = "length"
        if generating:
            for row, token in enumerate(runner.sample(generating)):
                sequence = generating[row].sequence
                is_scored = sequence.params.logprobs is not None
                self._append(sequence, token, runner.logits[row] if is_scored else None)
        for sequence, _, end in chunks:
            sequence.computed = end
            if sequence.finish_reason:
                self.scheduler.retire(sequence)


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


def _after_fork() -> None:
    for engine in _engines:
        engine._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
