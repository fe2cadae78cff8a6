"""Refusing the PyTorch calls that a launch graph would drop.

A replay repeats submitted steps and nothing else. So while a graph is recorded, a dispatch mode
lets through only what a replay has no need to repeat: views, uninitialised allocations, and the
argument checks and set-up that operators do for themselves.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils import _python_dispatch

from braze.errors import StateError

_dispatch: Any = _python_dispatch
_COMPOSITE = torch.DispatchKey.CompositeImplicitAutograd
_OPERATOR_MODULES = (
    "braze.ops.",
    "braze.backends.",
    "braze.distributed.",
    "braze.fusion.build.",
    "braze.runtime.graph",
)
# What computes nothing, though its schema does not say that it is a view.
ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_OTHERS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "is_same_size", "is_pinned"}


class _Guard(_python_dispatch.TorchDispatchMode):
    def __init__(self, is_recording: Callable[[], bool]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._is_recording = is_recording

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or the first recording would spend a second importing Dynamo.

    def __torch_dispatch__(
        self,
        func: Any,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if _is_always_allowed(func) or not self._is_recording() or _is_inside_an_operator():
            return func(*args, **kwargs)
        if any(kind is not Tensor for kind in types):
            return NotImplemented  # The subclass goes first, and its own calls come back here.
        if func.has_kernel_for_dispatch_key(_COMPOSITE):  # Such as reshape, which may copy.
            with pushed(self):
                # Not `decompose`, which prefers Python versions that copy where eager does not.
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        raise StateError(
            f"{func.overloadpacket} was called while a launch graph was being recorded, and a "
            "replay would leave it out: only Braze's operators are replayed. "
            "Move the call before or after the recording"
        )


@contextmanager
def guarded(is_recording: Callable[[], bool]) -> Iterator[None]:
    """Raise on this thread's PyTorch calls that compute, whenever `is_recording()` is true."""
    with pushed(_Guard(is_recording)):
        yield


@contextmanager
def unguarded() -> Iterator[None]:
    """Run a step as its replay will. Under any dispatch mode, PyTorch picks some other kernels."""
    if not isinstance(_dispatch._get_current_dispatch_mode(), _Guard):
        yield
        return
    with _dispatch._pop_mode_temporarily():
        yield


@contextmanager
def pushed(mode: _python_dispatch.TorchDispatchMode) -> Iterator[None]:
    # Entering a mode also saves and restores global flags, on which two threads would race.
    _dispatch._push_mode(mode)
    try:
        yield
    finally:
        _dispatch._pop_mode()


@cache
def _is_always_allowed(func: Any) -> bool:
    if func.namespace in {"braze", "profiler"}:
        return True
    if func.has_kernel_for_dispatch_key(_COMPOSITE):
        return False
    name = func.overloadpacket.__name__
    return func.is_view or torch.Tag.inplace_view in func.tags or name in ALLOCATIONS | _OTHERS


def _is_inside_an_operator() -> bool:
    frame = inspect.currentframe()
    while frame and not frame.f_globals.get("__name__", "").startswith(_OPERATOR_MODULES):
        frame = frame.f_back
    return frame is not None
