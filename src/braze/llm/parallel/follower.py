"""Under torchrun, every rank runs the script. Rank 0 drives; the others' engines follow it."""

import atexit
import copy
import itertools
import os
import queue
import sys
import weakref
from collections.abc import Iterable

from braze.errors import BrazeError, RankError, StateError
from braze.llm.engine.loop import Engine
from braze.llm.engine.sequence import Sequence
from braze.llm.parallel.engine import prompt_hash
from braze.llm.parallel.link import POLL_SECONDS
from braze.llm.parallel.messages import Close, Failed, Layers, Message, Progress
from braze.llm.parallel.ranks import FORKED, STARTUP_SECONDS, silence_error
from braze.llm.parallel.worker import Worker


class FollowerEngine(Engine):
    """Computes nothing itself: its rank's worker does. Sequences pair up in the order added."""

    def __init__(self, worker: Worker, inbox: queue.SimpleQueue[Message]) -> None:
        super().__init__([])
        self._worker, self._inbox = worker, inbox
        self._patience = max(self._settings.comm_timeout, STARTUP_SECONDS)
        self._sequences: weakref.WeakValueDictionary[int, Sequence] = weakref.WeakValueDictionary()
        self._serials = itertools.count()
        self._failure: BrazeError | None = None
        self._owner = os.getpid()
        atexit.register(self.close)

    def add(self, sequences: Iterable[Sequence]) -> None:
        self.check_open()
        for sequence in sequences:
            self._sequences[next(self._serials)] = sequence

    def close(self) -> None:
        """Go on working until rank 0 closes too, unless this script is ending in an error."""
        atexit.unregister(self.close)
        if os.getpid() != self._owner:
            return
        is_orderly = False
        try:
            while self._failure is None and not (sys.exception() or hasattr(sys, "last_value")):
                is_orderly = isinstance(self.receive(), Close)
        finally:
            self._failure = self._failure or StateError("this LLM has been closed")
            self._worker.finish(has_failed=not is_orderly)

    def check_open(self) -> None:
        if os.getpid() != self._owner:
            raise StateError(FORKED)
        if self._failure is not None:
            raise copy.copy(self._failure)

    def receive(self) -> Message:
        """The driver's next message. Raises if there will be none."""
        link = self._worker.link
        while True:
            self.check_open()
            has_ended = link.ended.is_set()
            try:
                message = self._inbox.get(timeout=POLL_SECONDS)
            except queue.Empty:
                if has_ended:
                    self._failure = RankError("rank 0 died")
                elif link.is_silent(self._patience):
                    self._failure = silence_error(0, self._patience)
                continue
            if isinstance(message, Failed):
                self._failure = message.error()
                continue
            if isinstance(message, Close):
                self._failure = StateError("rank 0 has closed this LLM")
            self._patience = self._settings.comm_timeout
            return message

    def _advance(self, *, offline: bool) -> None:
        message = self.receive()
        if isinstance(message, Layers):  # It comes before the warm-up's first step.
            self.layer_shapes = message.shapes
        for update in message.updates if isinstance(message, Progress) else ():
            sequence = self._sequences.get(update.serial)
            if sequence is None or sequence.finish_reason:
                continue
            if not sequence.generated and prompt_hash(sequence) != update.prompt_hash:
                raise StateError(
                    "this rank's prompt differs from rank 0's, or its adapter does; "
                    "all must make the same calls"
                )
            sequence.cached_tokens = update.cached_tokens
            sequence.apply_run(update.end, update.result)
