"""The driver's view of its ranks: sending to them, hearing from them, and telling which failed."""

import copy
import os
import queue
import time
from collections.abc import Callable
from functools import partial

from braze.errors import BrazeError, RankError, StateError, warn_once
from braze.llm.parallel.link import POLL_SECONDS, Link, Listener, send_all
from braze.llm.parallel.messages import Close, Failed, Message, Warned
from braze.llm.parallel.processes import Processes

# Importing PyTorch and reading weights can keep a sound rank quiet for a while.
STARTUP_SECONDS = 120
# One rank's death shows in the others as errors, which may arrive before the news of it does.
_ECHO_SECONDS = 1.0

FORKED = "an LLM with several ranks cannot be used after a fork"


def silence_error(rank: int, timeout: float) -> RankError:
    return RankError(f"rank {rank} was silent for {timeout:g} s (BRAZE_COMM_TIMEOUT)")


class Ranks:
    """After any failure the ranks are ended, and every later call raises it again."""

    def __init__(self, timeout: float, processes: Processes | None) -> None:
        self.links: dict[int, Link] = {}
        self.is_starting = True
        self.on_close: Callable[[bool], object] = lambda _has_failed: None
        self._timeout, self._processes = timeout, processes
        self._inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._reports: list[tuple[int, BrazeError, float]] = []
        self._failure: BrazeError | None = None
        self._owner = os.getpid()

    def gather(self, listener: Listener, count: int) -> None:
        """Wait for every rank to connect."""
        deadline = time.monotonic() + self._patience
        while missing := sorted(set(range(count)) - self.links.keys()):
            if arrival := listener.accept():
                rank, connection = arrival
                self.links[rank] = Link(connection, partial(self._deliver, rank), self._timeout)
                continue
            for rank in missing:
                if reason := self._processes and self._processes.exit_reason(rank):
                    raise RankError(f"rank {rank} died as it started ({reason})")
            if time.monotonic() > deadline:
                raise RankError(f"rank {missing[0]} did not start in {self._patience:g} s")

    def broadcast(self, message: Message) -> None:
        send_all([(self.links.values(), message)])

    def receive(self) -> Message:
        while True:
            self.check()
            try:
                message = self._inbox.get(timeout=POLL_SECONDS)
            except queue.Empty:
                continue
            if not isinstance(message, Warned):
                return message
            warn_once(message.text)

    def check(self) -> None:
        if os.getpid() != self._owner:
            raise StateError(FORKED)
        if self._failure is None and (failure := self._diagnose()):
            self.close(failure)
        if self._failure is not None:
            raise copy.copy(self._failure)  # A kept traceback would keep the caller's frames.

    def close(self, failure: BrazeError | None = None) -> None:
        if self._failure is not None or os.getpid() != self._owner:
            return
        self._failure = failure or StateError("this LLM has been closed")
        if self._processes is not None:
            self._processes.end()
        self.broadcast(Close() if failure is None else Failed.of(failure))
        for link in self.links.values():
            link.close()
        self.on_close(failure is not None)

    @property
    def _patience(self) -> float:
        return max(self._timeout, STARTUP_SECONDS) if self.is_starting else self._timeout

    def _deliver(self, rank: int, message: Message) -> None:
        if isinstance(message, Failed):
            self._reports.append((rank, message.error(), time.monotonic()))
        else:
            self._inbox.put(message)

    def _diagnose(self) -> BrazeError | None:
        for rank, link in self.links.items():
            if link.ended.is_set():
                reason = self._processes and self._processes.exit_reason(rank, _ECHO_SECONDS)
                return RankError(f"rank {rank} died" + (f" ({reason})" if reason else ""))
            if link.is_silent(self._patience):
                return silence_error(rank, self._patience)
        for rank, error, arrival in self._reports:
            if isinstance(error, RankError):
                if time.monotonic() <= arrival + _ECHO_SECONDS:
                    continue
                # While starting, a group runs out of patience with a stopped rank before we do.
                for other, link in self.links.items():
                    if link.is_silent(self._timeout):
                        return silence_error(other, self._timeout)
            error.args = (f"on rank {rank}: {error}",)
            return error
        return None
