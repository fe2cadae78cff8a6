"""The mode that sees each PyTorch call, and queues it, lets it pass, or drains the queue first."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from braze.fusion import internals
from braze.fusion.capture.pending import Pending, Promise
from braze.fusion.capture.sharing import mark_exported
from braze.fusion.capture.stream import Stream
from braze.fusion.report import name_of
from braze.fusion.rules.sketch import Unfusable, require
from braze.fusion.rules.table import EXPORTS, METADATA, READ_ONLY, ROWS, VIEWS, Function, Row

# `sample` is called at the first call, and then once in this many.
_SAMPLE_INTERVAL = 256


class Capture(TorchFunctionMode):
    """Runs on every PyTorch call in a block, so its common paths are kept short."""

    def __init__(self, stream: Stream, sample: Callable[[], None]) -> None:
        self._sample, self.calls = sample, 0
        self._set_stream(stream)

    def _set_stream(self, stream: Stream) -> None:
        self.stream, self._min_elements = stream, stream.min_elements
        self._queue, self._passed = stream.recipes, stream.report.passed

    @contextmanager
    def using(self, stream: Stream) -> Iterator[None]:
        """Queue on `stream` within a block. However that ends, nothing is left pending."""
        before = self.stream
        self._set_stream(stream)
        try:
            yield
        finally:
            latest = self.stream
            self._set_stream(before)
            stream.report.close()
            try:
                if latest is not stream:  # The blocks of generators and tasks can end out of order.
                    latest.drain("a block ended")
            finally:
                stream.drain("the block ended")

    def __torch_function__(
        self,
        func: Function,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if not self.calls % _SAMPLE_INTERVAL:
            self._sample()
        self.calls += 1
        row, least = ROWS.get(func), self._min_elements
        if row is None:
            is_wanted = Pending in types
        elif Pending in types and (row.may_follow is None or row.may_follow(args, Pending)):
            is_wanted = True
        else:
            is_wanted = not least or (bool(args) and row.gate(args, least))
        if is_wanted or self._queue or func in EXPORTS:
            return self._intercept(func, row, is_wanted, types, args, kwargs or {})
        self._passed[func] += 1
        return func(*args, **kwargs) if kwargs else func(*args)

    def _intercept(
        self,
        func: Function,
        row: Row | None,
        is_wanted: bool,
        types: Sequence[type],
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> Any:
        if func in METADATA:
            return func(*args, **kwargs)
        if func is F.dropout and not kwargs["training"] and 0 <= kwargs["p"] <= 1:
            return args[0]
        stream = self.stream
        writes = kwargs.get("out") is not None or (func is F.batch_norm and kwargs["training"])
        is_in_place = row is not None and (row.functional is not None or kwargs.get("inplace"))
        if is_wanted and not writes and (row is not None or func in VIEWS):
            try:
                with stream.lock, internals.without_overrides():
                    if row is None:
                        return self._view(func, args, kwargs)
                    if is_in_place:
                        return self._update(row.functional or func, args, kwargs)
                    return self._queue_call(func, args, kwargs)
            except Unfusable as reason:
                stream.report.unfused[name_of(func), str(reason)] += 1
        elif writes:
            stream.report.unfused[name_of(func), "it writes to memory that exists"] += 1
        else:
            self._passed[func] += 1
        if Pending in types or writes or is_in_place or (row is None and func not in READ_ONLY):
            stream.drain(name_of(func))
        result = func(*args, **kwargs)
        if func in EXPORTS:
            mark_exported(args[0])
        return result

    def _queue_call(self, func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        stream = self.stream
        (recipes, container), operands = stream.look_up(func, args, kwargs)
        if container is not None:
            ids = [stream.push(recipe, operands) for recipe in recipes]
            return container(list(map(stream.pending, ids, (x.form.result for x in recipes))))
        if not recipes:
            return args[0]
        return stream.pending(stream.push(recipes[0], operands), recipes[0].form.result)

    def _update(self, func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Work in place on a pending tensor, by letting it wait for a new result instead."""
        stream = self.stream
        kwargs = {name: value for name, value in kwargs.items() if name != "inplace"}
        require(args and type(args[0]) is Pending, "it writes to memory that exists")
        outcome, operands = stream.look_up(func, args, kwargs)
        promise = operands[0]
        if not isinstance(promise, Promise):  # The look-up drained the queue.
            raise Unfusable("it writes to memory that exists")
        require(not stream.has_views(promise.source), "it writes to a tensor that has views")
        (recipe,) = outcome.recipes
        require(recipe.form.result == promise.layout)
        args[0]._braze_promise = Promise(stream, stream.push(recipe, operands), *promise[2:])
        return args[0]

    def _view(self, func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        stream = self.stream
        views, operands = stream.look_up_view(func, args, kwargs)
        promise = operands[0]
        if not isinstance(promise, Promise):
            raise Unfusable("it is not a view of a pending tensor")
        if not views.layouts:
            return args[0]
        source = promise.source
        if views.is_of_copy:
            source = self._queue_call(Tensor.contiguous, args[:1], {})._braze_promise.source
        if views.is_tuple:
            return tuple([stream.pending(source, each, is_view=True) for each in views.layouts])
        return stream.pending(source, views.layouts[0], is_view=True)


class _Active(threading.local):
    capture: Capture | None = None


active = _Active()
"""The mode of this thread's outermost block."""


def can_suspend() -> bool:
    """Whether this thread has no block, or its mode is the innermost."""
    return active.capture is None or internals.modes()[-1:] == [active.capture]


@contextmanager
def suspended(name: str, reason: str) -> Iterator[None]:
    """Run the call `name` as if this thread had no block, provided that it `can_suspend`."""
    if (capture := active.capture) is None:
        yield
        return
    capture.stream.drain(name)
    capture.stream.report.unfused[name, reason] += 1
    with without_mode(capture):
        yield


@contextmanager
def without_mode(capture: Capture) -> Iterator[None]:
    """Only for the innermost mode, when its queue is empty."""
    internals.pop_mode()
    active.capture = None
    try:
        yield
    finally:
        active.capture = capture
        internals.push_mode(capture)
