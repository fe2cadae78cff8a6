"""Launch graphs: record the steps that operators run, then replay them with no Python between.

Every backend hands its work to `submit` as steps. A replay repeats the steps on the same
buffers, so it sees whatever they hold by then. Only steps are recorded, so any other PyTorch
call that computes raises during a recording. `submit_on_host` makes a step of such a call.
"""

import ctypes
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import groupby
from typing import Self

import torch

from braze.errors import StateError
from braze.runtime.recording_guard import guarded, unguarded
from braze.runtime.tracing import refuse_tracing

_recording: ContextVar[list["Step"] | None] = ContextVar("recording", default=None)
_times: ContextVar[dict[str, float] | None] = ContextVar("times", default=None)


class Step(ABC):
    """A piece of work that can run again. It keeps the buffers that it touches alive."""

    @abstractmethod
    def run(self, status: ctypes.c_int32 | None = None) -> None:
        """Do the work, stopping early if the word `status` turns nonzero."""

    @classmethod
    def join(cls, steps: Sequence[Self]) -> Sequence["Step"]:
        """Merge consecutive steps of this kind into fewer, where the backend can."""
        return steps


@dataclass(frozen=True)
class HostStep(Step):
    """Python code that runs between a graph's native segments."""

    name: str
    work: Callable[[], object]

    def run(self, status: ctypes.c_int32 | None = None) -> None:
        """Call the function."""
        start = time.perf_counter()
        self.work()
        if (times := active_profile()) is not None:
            times[self.name] += time.perf_counter() - start


class LaunchGraph:
    """The steps that `record` saw."""

    def __init__(self) -> None:
        self._segments: list[Step] | None = None
        self._status = ctypes.c_int32(0)

    def replay(self) -> None:
        """Run the recorded steps again."""
        if self._segments is None:
            raise StateError("this graph's recording has not finished, so it cannot be replayed")
        refuse_tracing()
        if (outer := _recording.get()) is not None:
            outer.extend(self._segments)
        for segment in self._segments:
            if not self._status.value:
                segment.run(self._status)
        if self._status.value:
            self._status.value = 0
            raise StateError("the replay was aborted; its output buffers are incomplete")

    def abort(self) -> None:
        """From any thread: make the running replay, or else the next, stop and raise."""
        self._status.value = 1

    def _seal(self, steps: Sequence[Step]) -> None:
        runs = [list(run) for _, run in groupby(steps, key=type)]
        self._segments = [segment for run in runs for segment in run[0].join(run)]


@contextmanager
def record() -> Iterator[LaunchGraph]:
    """Run the operators that the block calls, and keep them as a graph."""
    if _recording.get() is not None:
        raise StateError("a launch graph is already being recorded")
    graph = LaunchGraph()
    steps: list[Step] = []
    token = _recording.set(steps)
    try:
        with guarded(is_recording):
            yield graph
    finally:
        _recording.reset(token)
    graph._seal(steps)


class _Unrun(list[Step]):
    """Steps that `submit` lists without running them."""


@contextmanager
def dry_run() -> Iterator[list[Step]]:
    """List the steps that the block submits, and run none. Other calls are not checked."""
    steps = _Unrun()
    token = _recording.set(steps)
    try:
        yield steps
    finally:
        _recording.reset(token)


@contextmanager
def unobserved() -> Iterator[None]:
    """Keep a backend's own work, such as tuning, out of the caller's graph and profile."""
    recording, times = _recording.set(None), _times.set(None)
    try:
        yield
    finally:
        _recording.reset(recording)
        _times.reset(times)


def is_recording() -> bool:
    """Whether submitted steps are going into a graph."""
    return _recording.get() is not None


def submit(step: Step) -> None:
    """Run a step, and add it to the graph being recorded, if any."""
    refuse_tracing()
    if (steps := _recording.get()) is None:
        step.run()
        return
    if not isinstance(steps, _Unrun):
        with unguarded():
            step.run()
    steps.append(step)


def submit_on_host(name: str, work: Callable[[], object]) -> None:
    """Submit PyTorch code as a step, which replays in the autograd mode that it first ran in."""
    if not is_recording():
        HostStep(name, work).run()
    elif torch.is_inference_mode_enabled():
        submit(HostStep(name, torch.inference_mode()(work)))
    else:
        submit(HostStep(name, torch.no_grad()(work)))


@contextmanager
def profile() -> Iterator[dict[str, float]]:
    """Add up, by kernel name, the seconds of everything launched or replayed in the block."""
    times: dict[str, float] = defaultdict(float)
    token = _times.set(times)
    try:
        yield times
    finally:
        _times.reset(token)


def active_profile() -> dict[str, float] | None:
    """Where steps add their times, when someone is asking."""
    return _times.get()
