"""One thread's queue of operations, and the pending tensors that wait on it."""

import threading
from collections.abc import Sequence
from contextlib import ExitStack
from functools import lru_cache
from typing import Any, NoReturn
from weakref import ref

import torch
from torch import Tensor

from braze import settings
from braze.errors import StateError, warn_once
from braze.fusion import internals, layout
from braze.fusion.capture.calls import Calls, Input, calls_for
from braze.fusion.capture.guards import Guard, has_other_threads
from braze.fusion.capture.pending import Pending, Promise, materialize
from braze.fusion.frame import Source
from braze.fusion.layout import Layout
from braze.fusion.plan.protocol import Builder
from braze.fusion.report import Report
from braze.fusion.rules.recipes import Recipe
from braze.fusion.rules.sketch import Unfusable, require
from braze.fusion.rules.table import Function
from braze.fusion.run.client import can_fuse_on, client_for
from braze.fusion.run.queue import Queue
from braze.nn import PackedTensor
from braze.runtime.compiles import CompileBudget
from braze.runtime.graph import is_recording, unobserved
from braze.runtime.processor import compute_units

MIN_ELEMENTS = 1 << 18
"""Below this, a chain of eager operations runs in cache, and ends before a fused one has begun."""

MAX_OPERATIONS = 256
MAX_HELD_BYTES = 1 << 28
"""A queue keeps its inputs alive, so it is drained when they take this much, parameters aside."""


class Stream:
    """Queued operations share one device, inference mode, default dtype and `settings`.

    Other threads drain it too, so `lock` is held while it changes. A program may catch Ctrl-C and
    go on, so changes come in an order that leaves no number pointing at the wrong tensor.
    """

    _calls: Calls

    def __init__(
        self, report: Report, builders: Sequence[Builder], budget: CompileBudget, is_traced: bool
    ) -> None:
        self.report, self.builders, self.budget = report, tuple(builders), budget
        self.is_traced = is_traced
        self.lock = threading.RLock()
        self.recipes: list[Recipe] = []
        self._sources: list[tuple[int, ...]] = []
        self._inputs: list[Source] = []
        self._input_numbers: dict[object, int] = {}
        self._guards: dict[int, Guard] = {}
        self._held_bytes = 0
        self._has_threads = False
        self._pending: list[ref[Pending]] = []
        self._views: list[tuple[int, ref[Pending]]] = []
        self._state: Any = None
        least = settings.current().fusion_min_elements
        self.min_elements = MIN_ELEMENTS if least is None else least

    def look_up(
        self, func: Function, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Any, list[Promise | Input]]:
        """Get ready to queue a call that is made now, and find what it gives."""
        _require_no_obstacle()
        first: Any = args[0] if args else None
        if not isinstance(first, Tensor):
            first = first[0] if isinstance(first, list | tuple) and first else None
        require(isinstance(first, Tensor) and not torch.compiler.is_compiling())
        inference, dtype = torch.is_inference_mode_enabled(), torch.get_default_dtype()
        state = first.device, settings.current(), inference, dtype
        if state != self._state:
            self._change_state(*state)
        if len(self.recipes) >= MAX_OPERATIONS or self._held_bytes > MAX_HELD_BYTES:
            self.drain("the queue was full")
        return self._calls.look_up(self, func, args, kwargs)

    def look_up_view(
        self, func: Function, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Any, list[Promise | Input]]:
        """A view queues nothing, so the queue's state does not matter to it."""
        _require_no_obstacle()
        require(self.recipes, "a tensor is pending in another block")
        return self._calls.look_up(self, func, args, kwargs)

    def _change_state(
        self, device: torch.device, current: settings.Settings, inference: bool, dtype: torch.dtype
    ) -> None:
        if device.type not in ("cpu", "meta") and current.fusion_min_elements is None:
            warn_once(
                "braze.fuse has not been measured on a GPU, so it leaves tensors there to PyTorch. "
                "Set BRAZE_FUSION_MIN_ELEMENTS to fuse them; 16777216 is a start"
            )
            raise Unfusable("BRAZE_FUSION_MIN_ELEMENTS is not set, and it is not on the CPU")
        require(can_fuse_on(device, current.backend), "the device has no tuned kernels")
        self.drain("the device, inference mode or settings changed")
        self._state = device, current, inference, dtype
        self._calls = calls_for(device, self.min_elements, dtype)
        self._client, self._settings_key = client_for(device, self.builders), _key_of(current)

    def has_views(self, source: int) -> bool:
        return any(viewed == source and view() is not None for viewed, view in self._views)

    def push(self, recipe: Recipe, operands: Sequence[Promise | Input]) -> int:
        """Queue an operation, and return its id."""
        sources = [x.source if isinstance(x, Promise) else self._number_of(x) for x in operands]
        id = len(self.recipes)
        self._sources[id:] = (tuple(sources),)
        self.recipes.append(recipe)
        return id

    def pending(self, source: int, place: Layout, is_view: bool = False) -> Pending:
        """A tensor for the result of operation `source`, or for a view of it."""
        tensor = internals.placeholder(Pending, place, self._state[0])
        tensor._braze_promise = Promise(self, source, place, is_view)
        self._pending.append(reference := ref(tensor))
        if is_view:
            self._views.append((source, reference))
        return tensor

    def _number_of(self, operand: Input) -> int:
        tensor, place, is_shared = operand
        number = ~len(self._inputs)
        if is_shared:
            self._inputs.append(tensor.detach().clone())
            return number
        # A write replaces a packed matrix, so this one stays as it is.
        packed = tensor.packed if type(tensor) is PackedTensor else None
        key = packed or tensor.data_ptr(), place
        if (known := self._input_numbers.get(key)) is not None:
            return known
        if packed is not None:
            self._inputs.append(packed)
        elif self.is_traced:  # A graph cannot signal another thread, or call NumPy.
            self._inputs.append(tensor.detach())
        else:
            if not self._guards:  # The start of a thread drains the queue.
                self._has_threads = has_other_threads()
            guard = Guard(tensor, place, self._has_threads)
            self._inputs.append(guard.alias)
            self._guards[number] = guard
        self._input_numbers[key] = number
        if type(tensor) is Tensor:
            self._held_bytes += tensor.untyped_storage().nbytes()
        return number

    def drain(self, reason: str) -> None:
        """Compute every pending tensor. If that fails, they are computed eagerly first."""
        with self.lock:
            if not self.recipes:
                return
            _, current, inference, dtype = self._state
            self.report.drains[reason] += 1
            is_usual = not (internals.obstacle() or is_recording())
            with internals.without_overrides(), settings.pinned(current):
                if is_usual and torch.get_default_dtype() == dtype:
                    self._run(inference)
                    return
                with internals.unintercepted(), unobserved(), ExitStack() as stack:
                    # The mode does not see this change, and it decides how integers are promoted.
                    stack.callback(torch.set_default_dtype, torch.get_default_dtype())
                    torch.set_default_dtype(dtype)
                    self._run(inference)

    def _run(self, inference: bool) -> None:
        waiting = [(x, x._braze_promise) for each in self._pending if type(x := each()) is Pending]
        held = frozenset([promise.source for _, promise in waiting])  # type: ignore[union-attr]
        queue = Queue(tuple(self.recipes), tuple(self._sources), held, self._inputs, self._state[0])
        circumstances = self._settings_key, compute_units()
        with internals.inference_mode(inference):
            moved = {number for number, guard in self._guards.items() if not guard.is_in_place()}
            if moved:  # Nothing may read them.
                eager = queue._replace(held=held - self._dependents(moved))
                self._finish(waiting, eager.run_eagerly(), moved)
                return
            try:
                results = self._client.run(queue, circumstances, self.budget, self.report)
            except BaseException:
                self._finish(waiting, queue.run_eagerly(), moved)
                raise
            self._finish(waiting, results, moved)

    def _finish(
        self, waiting: Sequence[tuple[Pending, Any]], results: Any, moved: set[int]
    ) -> None:
        """Hand out the results. A tensor that depends on an overwritten input raises instead."""
        guards = self._guards.items()
        stale = self._dependents({n for n, guard in guards if n in moved or not guard.is_intact()})
        failed = [(tensor, each) for tensor, each in waiting if each.source in stale]
        waiting = [(tensor, each) for tensor, each in waiting if each.source not in stale]
        values = [
            layout.view(results[each.source], each.layout) if each.is_view else results[each.source]
            for _, each in waiting
        ]
        for (tensor, _), value in zip(waiting, values, strict=True):
            materialize(tensor, value)
        for tensor, promise in failed:
            tensor._braze_promise = promise._replace(stream=_Overwritten)
        for collection in (self._pending, self._views, self.recipes, self._sources):
            collection.clear()
        for inputs in (self._input_numbers, self._guards, self._inputs):
            inputs.clear()
        self._held_bytes = 0
        if failed:
            _Overwritten.drain()

    def _dependents(self, inputs: set[int]) -> set[int]:
        """These inputs, and the operations that depend on them."""
        stale = set(inputs)
        for id, sources in enumerate(self._sources if stale else ()):
            if not stale.isdisjoint(sources):
                stale.add(id)
        return stale


def _require_no_obstacle() -> None:
    if (obstacle := internals.obstacle()) is not None:
        raise Unfusable(obstacle)
    if internals.is_above_a_mode():
        raise Unfusable("another function mode is active")


@lru_cache(maxsize=64)
def _key_of(_current: settings.Settings) -> object:
    """Stands for equal settings, and is quicker to compare."""
    return object()


class _Overwritten:
    @staticmethod
    def drain(reason: str = "") -> NoReturn:
        raise StateError(
            "an input was overwritten while braze.fuse was deferring an operation on it (by "
            "another thread, NumPy or native code), so the result is lost. Call "
            "braze.runtime.synchronize() or leave the block before the input is written"
        )
