"""Repeating an operator's launches on new addresses, without its checks or its encoding.

Some operators check and launch by their arguments' shapes, strides and dtypes alone. A call that
has the same signature as an earlier one would pass the same checks, and make the same launches.
So only what a signature leaves out is checked again: that each tensor still has its memory, and
that no output overlaps another argument. Anything unusual goes to the operator itself.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from braze import settings
from braze.backends.base import PackedWeight
from braze.ops import dispatch, layout
from braze.ops.flatten import flatten_matrix
from braze.ops.selection import choose
from braze.runtime.graph import dry_run, is_recording
from braze.runtime.memory import prefer_huge_pages
from braze.runtime.tracing import is_transforming

CAPACITY = 1024
"""The most signatures that an operator keeps; with 0, none is used."""

_CPU = torch.device("cpu")
_SCALARS = {type(None), bool, int, float, str}
_PLAIN = {Tensor, torch.nn.Parameter}
_has_function_mode = torch._C._is_torch_function_mode_enabled

# Layers of one shape share their launches, so a packed weight counts as its layout and tensors.
_flat_weights: WeakKeyDictionary[PackedWeight, tuple[list[Tensor], str]] = WeakKeyDictionary()


class _Uncacheable(Exception):  # noqa: N818 - not an error: the operator takes the call.
    pass


class _Launches(NamedTuple):
    """`run` takes the addresses of the arguments' tensors, and then those of the fresh results."""

    run: Callable[[Sequence[int]], None]
    spans: list[int]  # In bytes, of each argument.
    fresh: list[tuple[tuple[int, ...], torch.dtype]]
    written: list[int]  # The arguments that are results.
    results: list[int]

    def repeat(self, tensors: list[Tensor]) -> Any:
        """The operator's result, or None if the tensors' memory is not as it must be."""
        addresses, spans = [], self.spans
        for number, tensor in enumerate(tensors):
            address, storage = tensor.data_ptr(), tensor.untyped_storage()
            if not address or address + spans[number] > storage.data_ptr() + storage.nbytes():
                return None
            addresses.append(address)
        for out in self.written:
            start, stop = addresses[out], addresses[out] + spans[out]
            for other, address in enumerate(addresses):
                if address < stop and start < address + spans[other] and other != out:
                    return None
        for shape, dtype in self.fresh:
            tensors.append(prefer_huge_pages(torch.empty(*shape, dtype=dtype, device=_CPU)))
            addresses.append(tensors[-1].data_ptr())
        self.run(addresses)
        if self.written:
            torch.autograd.graph.increment_version([tensors[out] for out in self.written])
        if len(self.results) == 1:
            return tensors[self.results[0]]
        return tuple(tensors[number] for number in self.results)


class LaunchCache:
    """Calls an operator that reads no tensor's values on the host, and writes only its results."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        # None where the launches cannot be repeated, as when an argument has to be copied.
        self._known: dict[Hashable, tuple[settings.Settings, _Launches | None]] = {}

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call the operator. Nothing may be tracing."""
        is_observed = is_recording() or dispatch.is_watched() or _has_function_mode()
        if is_observed or is_transforming() or not CAPACITY:
            return self._function(*args, **kwargs)
        signature: list[object] = [torch.get_num_threads(), len(kwargs), *kwargs]
        tensors: list[Tensor] = []
        try:
            _describe((*args, *kwargs.values()), signature, tensors, {})
        except (_Uncacheable, RuntimeError):  # A nested tensor has no shape to give.
            signature.clear()
        if signature:
            key, current = tuple(signature), settings.current()
            known = self._known.get(key)
            if known is None or known[0] is not current:
                return self._learn(key, current, tensors, args, kwargs)
            if known[1] is not None and (result := known[1].repeat(tensors)) is not None:
                return result
        return self._function(*args, **kwargs)

    def _learn(
        self,
        key: Hashable,
        current: settings.Settings,
        tensors: list[Tensor],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        if current.debug or current.backend not in ("auto", "cpu"):
            return self._function(*args, **kwargs)
        backend, overlay = choose(current.backend, _CPU)
        if overlay is not None or backend.name != "cpu":  # A plugin need not submit steps.
            return self._function(*args, **kwargs)
        with dry_run() as steps:
            result = self._function(*args, **kwargs)
        for step in steps:
            step.run()

        numbers = {id(tensor): number for number, tensor in enumerate(tensors)}
        results = result if isinstance(result, tuple) else (result,)
        fresh = [each for each in results if id(each) not in numbers]
        written = [numbers[id(each)] for each in results if id(each) in numbers]
        numbers |= {id(each): number for number, each in enumerate(fresh, len(tensors))}
        launches = None
        if (run := backend.relocatable(steps, tensors + fresh)) is not None:
            spans = [len(layout.byte_range(tensor)) for tensor in tensors]
            kinds = [(tuple(each.shape), each.dtype) for each in fresh]
            launches = _Launches(run, spans, kinds, written, [numbers[id(x)] for x in results])
        if len(self._known) >= CAPACITY:
            self._known.clear()
        self._known[key] = current, launches
        return result


def _describe(
    values: Iterable[Any], signature: list[object], tensors: list[Tensor], seen: dict[int, int]
) -> None:
    """Add `values` to a signature, and each tensor among them once to `tensors`."""
    for x in values:
        kind = type(x)
        if kind in _PLAIN:
            if not x.is_cpu or (x.requires_grad and torch.is_grad_enabled()):
                raise _Uncacheable
            number = seen.setdefault(id(x), len(tensors))
            if number == len(tensors):
                tensors.append(x)
            signature += x.dtype, x.layout, x.shape, x.stride(), x.is_neg(), number
        elif kind in _SCALARS:
            signature += kind, x
        elif isinstance(x, tuple):
            signature += kind, len(x)
            _describe(x, signature, tensors, seen)
        elif PackedWeight in kind.__mro__ and x.device == _CPU:
            if (flat := _flat_weights.get(x)) is None:
                flat = _flat_weights[x] = flatten_matrix(x)
            signature += kind, flat[1]
            tensors += flat[0]
        else:
            raise _Uncacheable
