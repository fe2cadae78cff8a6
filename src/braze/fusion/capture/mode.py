"""The mode that sees each PyTorch call, and queues it, lets it pass, or drains the queue first."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from braze import settings
from braze.errors import warn_once
from braze.fusion import internals, layout
from braze.fusion.capture.bypass import ModuleBypass
from braze.fusion.capture.pending import Pending
from braze.fusion.capture.sharing import is_shared, mark_exported
from braze.fusion.capture.stream import Stream
from braze.fusion.report import name_of
from braze.fusion.rules.recipes import Signature, describe, freeze
from braze.fusion.rules.sketch import Arg, Unfusable, require
from braze.fusion.rules.table import EXPORTS, METADATA, READ_ONLY, ROWS, VIEWS, Function, Row
from braze.fusion.rules.views import describe_view
from braze.fusion.run.client import can_fuse_on
from braze.nn import PackedTensor

# Shared memory up to this size is copied into the queue. Buffers mapped from a file are such.
_MAX_COPIED_BYTES = 1 << 15
# After this many calls in a row with nothing to fuse, modules start to bypass the mode.
_IDLE_CALLS = 1000


class Capture(TorchFunctionMode):
    """Runs on every PyTorch call in a block, so the path for an empty queue is kept short."""

    def __init__(self, stream: Stream) -> None:
        self._bypass: ModuleBypass | None = None
        self._set_stream(stream)

    def _end_bypass(self) -> None:
        self._idle_calls = 0
        if self._bypass is not None:
            self._bypass.remove()
            self._bypass = None

    def _set_stream(self, stream: Stream) -> None:
        self._end_bypass()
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
        row = ROWS.get(func)
        is_large = row is not None and (
            not self._min_elements or (args and row.gate(args, self._min_elements))
        )
        if is_large or self._queue or func in EXPORTS:
            self._end_bypass()
            return self._intercept(
                func, row, is_large or Pending in types, types, args, kwargs or {}
            )
        self._passed[func] += 1
        self._idle_calls += 1
        if self._idle_calls == _IDLE_CALLS and self._min_elements:
            self._bypass = ModuleBypass(self, self._queue, self._min_elements)
        return func(*args, **kwargs) if kwargs else func(*args)

    def _intercept(
        self,
        func: Function,
        row: Row | None,
        is_wanted: object,
        types: Sequence[type],
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> Any:
        if func in METADATA:
            return func(*args, **kwargs)
        if func is F.dropout and not kwargs["training"] and 0 <= kwargs["p"] <= 1:
            return args[0]
        writes = kwargs.get("out") is not None or (func is F.batch_norm and kwargs["training"])
        is_in_place = row is not None and bool(row.functional or kwargs.get("inplace"))
        if is_wanted and not writes and (row is not None or func in VIEWS):
            try:
                with self.stream.lock, internals.without_overrides():
                    if row is None:
                        return self._view(func, args, kwargs)
                    if is_in_place:
                        return self._update(row.functional or func, args, kwargs)
                    return self._queue_call(func, args, kwargs)
            except Unfusable as reason:
                self.stream.report.unfused[name_of(func), str(reason)] += 1
        elif writes:
            self.stream.report.unfused[name_of(func), "it writes to memory that exists"] += 1
        else:
            self._passed[func] += 1
        if Pending in types or writes or is_in_place or (row is None and func not in READ_ONLY):
            self.stream.drain(name_of(func))
        result = func(*args, **kwargs)
        if func in EXPORTS:
            mark_exported(args[0])
        return result

    def _signature(
        self, func: Function, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Signature, list[Tensor]]:
        """Freeze a call, and make the stream ready for it."""
        if (obstacle := internals.obstacle()) is not None:
            raise Unfusable(obstacle)
        require(not internals.is_above_a_mode(), "another function mode is active")
        require(args and not torch.compiler.is_compiling())
        first = args[0][0] if isinstance(args[0], list | tuple) and args[0] else args[0]
        require(isinstance(first, Tensor))
        stream, device, current = self.stream, first.device, settings.current()
        require(can_fuse_on(device, current.backend), "the device has no tuned kernels")
        stream.enter(device, current)
        tensors: list[Tensor] = []

        def stand_in(tensor: Tensor) -> Arg:
            promise = stream.promise_of(tensor)
            if promise is None:
                _check_input(tensor, device)
            tensors.append(tensor)
            place = layout.layout_of(tensor) if promise is None else promise.layout
            return Arg(len(tensors) - 1, place, type(tensor) is PackedTensor)

        frozen = tuple([freeze(each, stand_in) for each in args])
        named = tuple([(name, freeze(each, stand_in)) for name, each in kwargs.items()])
        return Signature(func, frozen, named), tensors

    def _queue_call(self, func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        stream = self.stream
        signature, tensors = self._signature(func, args, kwargs)
        outcome = describe(signature, stream.device, self._min_elements, torch.get_default_dtype())
        if isinstance(outcome, str):
            raise Unfusable(outcome)
        if not outcome.recipes:
            return args[0]
        results = [
            stream.pending(stream.push(recipe, tensors), recipe.form.result, is_view=False)
            for recipe in outcome.recipes
        ]
        return results[0] if outcome.container is None else outcome.container(results)

    def _update(self, func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        """Work in place on a pending tensor, by letting it wait for a new result instead."""
        stream, target = self.stream, args[0]
        kwargs = {name: value for name, value in kwargs.items() if name != "inplace"}
        signature, tensors = self._signature(func, args, kwargs)
        promise = stream.promise_of(target)
        require(promise is not None, "it writes to memory that exists")
        assert promise is not None
        require(not stream.has_views(promise.source), "it writes to a tensor that has views")
        outcome = describe(signature, stream.device, self._min_elements, torch.get_default_dtype())
        if isinstance(outcome, str):
            raise Unfusable(outcome)
        (recipe,) = outcome.recipes
        require(recipe.form.result == promise.layout)
        target._braze_promise = promise._replace(source=stream.push(recipe, tensors))
        return target  # type: ignore[no-any-return]

    def _view(self, func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        stream = self.stream
        signature, tensors = self._signature(func, args, kwargs)
        promise = stream.promise_of(args[0])
        takes_shape = name_of(func).endswith("_as")  # Other tensors would give indices or sizes.
        require(promise is not None and (len(tensors) == 1 or takes_shape))
        views = describe_view(signature, stream.device)
        require(views is not None, "it is not a plain view")
        assert promise is not None
        assert views is not None
        if not views.layouts:
            return args[0]
        if views.is_of_copy:
            copy = self._queue_call(Tensor.contiguous, args[:1], {})
            promise = copy._braze_promise
        results = tuple(stream.pending(promise.source, x, is_view=True) for x in views.layouts)
        return results if views.is_tuple else results[0]


class _Active(threading.local):
    capture: Capture | None = None


active = _Active()
"""The mode of this thread's outermost block."""


def _check_input(tensor: Tensor, device: torch.device) -> None:
    """Raise `Unfusable` unless reading the tensor later gives the same values as now."""
    kind = type(tensor)
    require(tensor.device == device, "its tensors are on different devices")
    require(kind in (Tensor, nn.Parameter, PackedTensor), "a tensor is of a subclass")
    if tensor.requires_grad and torch.is_grad_enabled():
        warn_once("code that needs gradients runs unfused; use torch.inference_mode() to fuse it")
        raise Unfusable("it needs gradients")
    if kind is PackedTensor:
        return
    is_plain = tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_neg()
    require(is_plain and tensor.numel() and tensor.data_ptr(), "a tensor is empty or not dense")
    is_copyable = tensor.nbytes <= _MAX_COPIED_BYTES and tensor.is_contiguous()
    require(is_copyable or not is_shared(tensor), "its memory is shared, as by NumPy")
