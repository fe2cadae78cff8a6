"""Turns a step of a model's own code into a launch graph.

A trace lists the operators that the step ran, with each temporary as a view of a numbered buffer.
Buffers then get fixed addresses, so views need no work in a replay, and the operators are
recorded on those. That is right for any step of the same shape, unless the values in tensors
reached Python, or the step wrote to a tensor that outlives it.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from braze import runtime
from braze.llm.models.transformers.programs import submit_exactly
from braze.nn.weight import WeightView
from braze.runtime.graph import submit_on_host
from braze.runtime.recording_guard import ALLOCATIONS, pushed

_COMPOSITE = torch.DispatchKey.CompositeImplicitAutograd
_SMALLEST_BUFFER = 256

_tracer: ContextVar["_Tracer | None"] = ContextVar("tracer", default=None)

Scratch = dict[tuple[int, torch.device], list[Tensor]]
"""Memory for temporaries, by size. Graphs that never run at the same time can share it."""


class UntraceableError(Exception):
    """The step has run, but a replay might not repeat it."""


def run(operator: Callable[..., object], *args: Any, out: Tensor) -> Tensor:
    """Call code that consists of Braze's operators, and writes to `out`. A trace takes it whole."""
    if (tracer := _tracer.get()) is None or tracer.is_paused:
        operator(*args, out=out)
        return out
    tracer.add(operator, args, {"out": out})
    tracer.is_paused = True
    operator(*args, out=out)
    tracer.is_paused = False
    return out


def give_up(reason: str) -> None:
    """Spoil the trace under way, if any. The step goes on."""
    if (tracer := _tracer.get()) is not None and not tracer.is_paused:
        tracer.obstacle = tracer.obstacle or reason


def record(step: Callable[[], None], scratch: Scratch) -> runtime.LaunchGraph:
    """Run `step`, twice, and keep it as a graph."""
    tracer = _Tracer()
    token = _tracer.set(tracer)
    try:
        with pushed(tracer):
            step()
    finally:
        _tracer.reset(token)
    if tracer.obstacle:
        raise UntraceableError(tracer.obstacle)
    calls = tracer.placed(scratch)
    with runtime.record() as graph:
        for call in calls:
            call()
    return graph


@dataclass(eq=False)
class _Buffer:
    nbytes: int
    device: torch.device
    last_use: int = 0


@dataclass(frozen=True, slots=True)
class _View:
    buffer: _Buffer
    dtype: torch.dtype
    geometry: tuple[Any, ...]


class _Tracer(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.is_paused, self.obstacle = False, ""
        self._calls: list[tuple[Callable[..., object], Any, Any]] = []
        # A weak reference frees the memory, but keeps another storage from taking its identity.
        self._buffers: dict[StorageWeakRef, _Buffer] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(
        self,
        func: Any,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if self.is_paused or self.obstacle:
            return func(*args, **kwargs)
        if any(kind is not Tensor for kind in types):
            if not isinstance(result := func(*args, **kwargs), WeightView):
                self.obstacle = f"it applies {func} to a packed weight"
            return result
        if func.has_kernel_for_dispatch_key(_COMPOSITE):  # Such as reshape, which may be a view.
            with pushed(self):
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        result = func(*args, **kwargs)
        if not (func.is_view or torch.Tag.inplace_view in func.tags):
            self._note(func, args, kwargs, result)
        return result

    def add(self, operator: Callable[..., object], args: Any, kwargs: dict[str, Any]) -> None:
        self._calls.append((operator, _map(self._describe, args), _map(self._describe, kwargs)))

    def placed(self, scratch: Scratch) -> list[Callable[[], object]]:
        """The calls on real tensors. A buffer's memory goes to another after its last use."""
        free = defaultdict(list, {kind: list(each) for kind, each in scratch.items()})
        held: dict[_Buffer, Tensor] = {}

        def place(view: Any) -> Any:
            if not isinstance(view, _View):
                return view
            if (buffer := view.buffer) not in held:
                size = max(1 << (buffer.nbytes - 1).bit_length(), _SMALLEST_BUFFER)
                if not free[kind := (size, buffer.device)]:
                    free[kind].append(torch.empty(size, dtype=torch.uint8, device=buffer.device))
                    scratch.setdefault(kind, []).extend(free[kind])
                held[buffer] = free[kind].pop()
            return held[buffer].view(view.dtype).as_strided(*view.geometry)

        calls: list[Callable[[], object]] = []
        for index, (operator, args, kwargs) in enumerate(self._calls):
            calls.append(partial(operator, *_map(place, args), **_map(place, kwargs)))
            for buffer in [each for each in held if each.last_use == index]:
                free[len(held[buffer]), buffer.device].append(held.pop(buffer))
        return calls

    def _note(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        results = tree_leaves(result)
        if not all(isinstance(each, Tensor) for each in results) or _has_dynamic_shape(func, args):
            self.obstacle = f"its Python code depends on the values in tensors, through {func}"
        elif torch.Tag.nondeterministic_seeded in func.tags:
            self.obstacle = f"it draws random numbers, through {func}"
        elif func._schema.is_mutable:
            if not all(_storage(each) in self._buffers for each in results):
                self.obstacle = f"it changes its own state, through {func}"
            self.add(_submit, (func, args, kwargs, ()), {})
        else:
            inputs = {_storage(x) for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)}
            fresh = [each for each in results if _storage(each) not in inputs]
            for each in fresh:
                self._buffers[_storage(each)] = _Buffer(
                    each.untyped_storage().nbytes(), each.device
                )
            if fresh and func.overloadpacket.__name__ not in ALLOCATIONS:
                self.add(_submit, (func, args, kwargs, results), {})

    def _describe(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or (buffer := self._buffers.get(_storage(value))) is None:
            return value
        buffer.last_use = len(self._calls)
        return _View(buffer, value.dtype, (value.shape, value.stride(), value.storage_offset()))


def _storage(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())  # type: ignore[no-untyped-call]


def _map(function: Callable[[Any], Any], value: Any) -> Any:
    """Like `tree_map`, which would take several times as long."""
    if type(value) in (tuple, list):
        return type(value)([_map(function, each) for each in value])
    if type(value) is dict:
        return {name: _map(function, each) for name, each in value.items()}
    return function(value)


def _has_dynamic_shape(func: Any, args: Sequence[Any]) -> bool:
    if func is torch.ops.aten.index.Tensor:
        return any(each is not None and each.dtype.itemsize == 1 for each in args[1])  # a mask
    return torch.Tag.dynamic_output_shape in func.tags


def _submit(func: Any, args: Any, kwargs: dict[str, Any], outs: Sequence[Tensor]) -> None:
    """One of PyTorch's operators. It has no `outs` if it writes to an argument."""

    def work() -> None:
        results = func(*args, **kwargs)
        for out, result in zip(outs, [results] if len(outs) == 1 else results or (), strict=False):
            out.copy_(result)

    if not outs:
        submit_on_host(str(func), partial(func, *args, **kwargs))
    elif not submit_exactly(func, args, kwargs, outs[0]):
        submit_on_host(str(func), work)
