"""Blocks of fused code, and calls that step out of them where eager code measures faster."""

import inspect
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from types import FrameType
from typing import Any
from weakref import finalize, ref

import torch
from torch import nn

from braze import settings
from braze.errors import warn_once
from braze.fusion import internals
from braze.fusion.capture.contest import Contests
from braze.fusion.capture.mode import Capture, active, can_suspend, suspended
from braze.fusion.capture.patches import patches
from braze.fusion.capture.stream import Stream
from braze.fusion.plan.protocol import Builder
from braze.fusion.report import Report
from braze.runtime.compiles import CompileBudget, compile_count

COMPILE_SECONDS = 1.0
"""A block compiles for about this long. What is left runs in PyTorch, until a later block."""

Block = Callable[[], AbstractContextManager[Report]]

_MODULE_CALL = nn.Module._call_impl.__code__
# By the module's id, since its class may define equality.
_module_contests: dict[int, Contests] = {}
# The classes of the modules that blocks were last found calling.
_routed_classes: deque[ref[type[nn.Module]]] = deque(maxlen=32)


class _Thread(threading.local):
    is_in_contest = False


_thread = _Thread()


@contextmanager
def eager_block(builders: Sequence[Builder] = ()) -> Iterator[Report]:
    """A block in which any Python may run."""
    with patches.applied(), block(builders) as report:
        if not _thread.is_in_contest:
            for each in tuple(_routed_classes):
                if (kind := each()) is not None:
                    patches.route_calls(kind, _route)
        yield report


@contextmanager
def block(
    builders: Sequence[Builder] = (),
    is_traced: bool = False,
    compile_seconds: float = COMPILE_SECONDS,
) -> Iterator[Report]:
    report = Report()
    if missing := internals.missing():
        warn_once(f"this PyTorch lacks {', '.join(missing)}, so braze.fuse runs code unfused")
        yield report
        return
    budget = CompileBudget(compile_seconds if _may_depend_on_time() else math.inf)
    if (capture := active.capture) is not None:
        # A second mode would see each call twice, so the one in force changes streams.
        outer = capture.stream
        outer.drain("a block began")
        budget = budget if math.isinf(budget.seconds + outer.budget.seconds) else outer.budget
        try:
            with capture.using(Stream(report, (*outer.builders, *builders), budget, is_traced)):
                yield report
        finally:
            outer.report.include(report)
    else:
        stream = Stream(report, builders, budget, is_traced)
        is_watched = not is_traced and not _thread.is_in_contest
        sample = partial(_find_outermost, len(_module_frames())) if is_watched else lambda: None
        active.capture = capture = Capture(stream, sample)
        try:
            with capture, capture.using(stream):
                yield report
        finally:
            active.capture = None


def _may_depend_on_time() -> bool:
    """Whether measurements may choose what runs, and so the last bits of a result."""
    is_forced = settings.current().fusion_min_elements == 0
    return not is_forced and not torch.are_deterministic_algorithms_enabled()


def call_faster_way(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    name: str,
    contests: Contests,
    fusing: Block,
) -> Any:
    """Call `function` inside `fusing()`, or outside any block if that has measured faster."""
    outer = active.capture
    is_free = _may_depend_on_time() and not (outer and outer.stream.builders)
    contest = contests.of((*args, *kwargs.values())) if is_free and can_suspend() else None
    is_eager, is_timed = (False, False) if contest is None else contest.next_turn()
    if outer is not None:
        outer.stream.drain(name)
    elif is_eager and not is_timed:
        return function(*args, **kwargs)
    compiles, start = compile_count(), time.perf_counter()
    if is_eager:
        reason = "it was being timed unfused" if is_timed else "it measured faster unfused"
        with suspended(name, reason):
            result = function(*args, **kwargs)
    else:
        with fusing() as report:
            result = function(*args, **kwargs)
    if contest is not None and is_timed and compile_count() == compiles:
        seconds = time.perf_counter() - start
        contest.note_eager(seconds) if is_eager else contest.note_fused(seconds, report)
    return result


def call_module(
    module: nn.Module,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    fusing: Block,
) -> Any:
    """`call_faster_way` for a module, unless one that it is a part of is fused as a whole."""
    was_in_contest = _thread.is_in_contest
    if was_in_contest and active.capture is not None:
        with fusing():
            return function(*args, **kwargs)
    contests = _contests_of(module)
    try:
        _thread.is_in_contest = True
        return call_faster_way(function, args, kwargs, type(module).__name__, contests, fusing)
    finally:
        _thread.is_in_contest = was_in_contest


def _contests_of(module: nn.Module) -> Contests:
    if (contests := _module_contests.get(id(module))) is None:
        finalize(module, _module_contests.pop, id(module), None)
        contests = _module_contests.setdefault(id(module), Contests())
    return contests


class _Route:
    """What a module calls in place of itself: None, unless it is a model that a block calls.

    PyTorch asks twice for one call, so no other thread may be able to turn the answer to None.
    """

    def __get__(self, module: nn.Module | None, kind: type) -> Callable[..., Any] | None:
        if _thread.is_in_contest or (capture := active.capture) is None:
            return None
        if module is None or id(module) not in _module_contests:
            return None
        if capture.stream.is_traced or not capture.stream.min_elements:
            return None
        return lambda *args, **kwargs: call_module(module, module._call_impl, args, kwargs, block)


_route = _Route()


def _module_frames() -> list[FrameType]:
    """Those of the modules that this thread is calling, the outermost last."""
    frames, frame = [], inspect.currentframe()
    while frame is not None:
        if frame.f_code is _MODULE_CALL:
            frames.append(frame)
        frame = frame.f_back
    return frames


def _find_outermost(outside: int) -> None:
    """Take over the calls of the model that the block is in. `outside` modules enclose the block.

    Hooks would show the same, but they slow every module of the process.
    """
    if _thread.is_in_contest or len(frames := _module_frames()) <= outside:
        return
    module = frames[~outside].f_locals["self"]
    if module._modules:  # A single layer fuses with what comes after it.
        _contests_of(module)
        if ref(type(module)) not in tuple(_routed_classes):
            _routed_classes.append(ref(type(module)))
        patches.route_calls(type(module), _route)
