"""One thread's queue of operations, and the pending tensors that wait on it."""

import threading
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NoReturn

import torch
from torch import Tensor

from braze import settings
from braze.errors import StateError
from braze.fusion import internals, layout
from braze.fusion.capture.guards import Guard
from braze.fusion.capture.pending import Pending, Promise, materialize
from braze.fusion.capture.sharing import is_shared
from braze.fusion.layout import Layout
from braze.fusion.plan.protocol import Builder
from braze.fusion.report import Report
from braze.fusion.rules.recipes import Recipe
from braze.fusion.run.client import Queue, client_for
from braze.nn import PackedTensor
from braze.runtime.graph import is_recording, unobserved

MIN_ELEMENTS = 1 << 18
"""Below this, a chain of eager operations runs in cache, and ends before a fused one has begun."""

MAX_OPERATIONS = 256
MAX_HELD_BYTES = 1 << 28
"""A queue keeps its inputs alive, so it is drained when they take this much, parameters aside."""


class Stream:
    """Queued operations share one device, one inference mode and one `settings`.

    Other threads drain it too, so `lock` is held while it changes.
    """

    def __init__(self, report: Report, builders: Sequence[Builder], is_traced: bool) -> None:
        self.report, self.builders = report, tuple(builders)
        self._is_traced = is_traced
        self.lock = threading.RLock()
        self.recipes: list[Recipe] = []
        self._sources: list[tuple[int, ...]] = []
        self._inputs: list[Tensor] = []
        self._input_numbers: dict[object, int] = {}
        self._guards: dict[int, Guard] = {}
        self._held_bytes = 0
        self._pending: weakref.WeakValueDictionary[int, Pending] = weakref.WeakValueDictionary()
        self.device = torch.device("cpu")
        self._is_inference = False
        self._default_dtype = torch.get_default_dtype()
        self._settings = settings.current()
        least = self._settings.fusion_min_elements
        self.min_elements = MIN_ELEMENTS if least is None else least

    def enter(self, device: torch.device, current: settings.Settings) -> None:
        """Get ready to queue a call that is made now."""
        state = device, torch.is_inference_mode_enabled(), torch.get_default_dtype()
        before = self.device, self._is_inference, self._default_dtype
        if current is not self._settings or state != before:
            self.drain("the device, inference mode or settings changed")
            (self.device, self._is_inference, self._default_dtype), self._settings = state, current
        if len(self.recipes) >= MAX_OPERATIONS or self._held_bytes > MAX_HELD_BYTES:
            self.drain("the queue was full")

    def promise_of(self, tensor: Tensor) -> Promise | None:
        """What the tensor waits for, if it waits on this stream."""
        return vars(tensor)["_braze_promise"] if id(tensor) in self._pending else None

    def has_views(self, source: int) -> bool:
        promises = (vars(each)["_braze_promise"] for each in self._pending.values())
        return any(promise.source == source and promise.is_view for promise in promises)

    def push(self, recipe: Recipe, operands: Sequence[Tensor]) -> int:
        """Queue an operation, and return its id."""
        self._sources.append(tuple(map(self._source_of, operands, recipe.layouts)))
        self.recipes.append(recipe)
        return len(self.recipes) - 1

    def pending(self, source: int, place: Layout, is_view: bool) -> Pending:
        """A tensor for the result of operation `source`, or for a view of it."""
        tensor = internals.placeholder(Pending, place, self.device)
        tensor._braze_promise = Promise(self.drain, source, place, is_view)
        self._pending[id(tensor)] = tensor
        return tensor

    def _source_of(self, tensor: Tensor, place: Layout) -> int:
        if (promise := self.promise_of(tensor)) is not None:
            return promise.source
        if type(tensor) is PackedTensor:
            key: object = id(tensor.packed), tensor.dtype
        else:
            tensor = tensor.clone() if is_shared(tensor) else tensor
            key = tensor.data_ptr(), place
        if key not in self._input_numbers:
            self._input_numbers[key] = self._add_input(tensor, place)
        return self._input_numbers[key]

    def _add_input(self, tensor: Tensor, place: Layout) -> int:
        number = ~len(self._inputs)
        if type(tensor) is PackedTensor:  # A write replaces the packed matrix, so keep this one.
            self._inputs.append(PackedTensor(tensor.packed, tensor.dtype))
            return number
        if self._is_traced:  # A graph cannot signal another thread, or call NumPy.
            self._inputs.append(tensor.detach())
        else:
            self._guards[number] = guard = Guard(tensor, place)
            self._inputs.append(guard.alias)
        if type(tensor) is Tensor:
            self._held_bytes += tensor.untyped_storage().nbytes()
        return number

    def drain(self, reason: str) -> None:
        """Compute every pending tensor. If that fails, they are computed eagerly first."""
        with self.lock, ExitStack() as stack:
            if not self.recipes:
                return
            stack.enter_context(internals.unintercepted())
            stack.enter_context(torch.inference_mode(self._is_inference))
            stack.enter_context(settings.pinned(self._settings))
            # The mode does not see this change, and it decides how PyTorch promotes integers.
            if (default := torch.get_default_dtype()) != self._default_dtype:
                stack.callback(torch.set_default_dtype, default)
                torch.set_default_dtype(self._default_dtype)
            if is_recording():
                stack.enter_context(unobserved())
            waiting = [(x, vars(x)["_braze_promise"]) for x in self._pending.values()]
            held = frozenset(promise.source for _, promise in waiting)
            queue = Queue(self.recipes, self._sources, self._inputs, held)
            client = client_for(self.device, self.builders)
            self.report.drains[reason] += 1
            try:
                results = client.run(queue, self.report)
            except BaseException:
                self._finish(waiting, client.run_eagerly(queue))
                raise
            self._finish(waiting, results)

    def _finish(
        self, waiting: Sequence[tuple[Pending, Promise]], results: dict[int, Tensor]
    ) -> None:
        """Hand out the results. A tensor that depends on an overwritten input raises instead."""
        stale = self._stale_sources()
        failed = [(tensor, each) for tensor, each in waiting if each.source in stale]
        waiting = [(tensor, each) for tensor, each in waiting if each.source not in stale]
        values = [
            layout.view(results[each.source], each.layout) if each.is_view else results[each.source]
            for _, each in waiting
        ]
        for (tensor, _), value in zip(waiting, values, strict=True):
            materialize(tensor, value)
        for tensor, promise in failed:
            tensor._braze_promise = promise._replace(drain=_raise_overwritten)
        for collection in (self._sources, self._inputs, self._input_numbers, self._guards):
            collection.clear()
        self._pending.clear()
        self.recipes.clear()
        self._held_bytes = 0
        if failed:
            _raise_overwritten()

    def _stale_sources(self) -> set[int]:
        """The inputs that changed while queued, and the operations that depend on them."""
        stale = {number for number, guard in self._guards.items() if not guard.is_intact()}
        for id, sources in enumerate(self._sources if stale else ()):
            if not stale.isdisjoint(sources):
                stale.add(id)
        return stale


def _raise_overwritten(_reason: str = "") -> NoReturn:
    raise StateError(
        "an input was overwritten while braze.fuse was deferring an operation on it (by another "
        "thread, NumPy or native code), so the result is lost. Call "
        "braze.runtime.synchronize() or leave the block before the input is written"
    )
