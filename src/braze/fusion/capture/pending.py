"""Tensors that have not been computed yet."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from braze.fusion import internals
from braze.fusion.layout import Layout
from braze.fusion.rules.table import METADATA


class Drainable(Protocol):
    def drain(self, reason: str) -> None: ...


class Promise(NamedTuple):
    """A view of the result of operation `source`, which `stream` has queued."""

    stream: Drainable
    source: int
    layout: Layout
    is_view: bool


def _unseen(method: Callable[..., Any]) -> Any:
    """Models ask for sizes all the time, and a trip through both overrides costs ten times more."""

    def direct(*args: Any, **kwargs: Any) -> Any:
        with internals.without_overrides():
            return method(*args, **kwargs)

    return direct


class Pending(Tensor):
    """It has a layout but no memory, and turns into a plain tensor when its queue is drained.

    C++ code may still hold the old `TensorImpl`. That stays a `Pending`, whose `_braze_promise`
    is the plain tensor.
    """

    _braze_promise: Promise | Tensor

    size, dim = _unseen(Tensor.size), _unseen(Tensor.dim)
    shape, dtype, device, ndim = (
        property(_unseen(getattr(Tensor, name).__get__))
        for name in ("shape", "dtype", "device", "ndim")
    )

    def as_subclass(self, cls: Any) -> Any:
        """PyTorch hides this call from overrides, and cannot retype what dispatch returns."""
        return Tensor.as_subclass(_materialized(self), cls)

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func in METADATA:
            with internals.without_subclasses():
                return func(*args, **kwargs or {})
        return func(*_materialized(args), **_materialized(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        return func(*_materialized(args), **_materialized(kwargs or {}))


def materialize(pending: Pending, value: Tensor) -> None:
    """Make `pending` be `value`, an object that must not be used again."""
    internals.swap(pending, value)
    del pending._braze_promise
    vars(value)["_braze_promise"] = pending


def _materialized(value: Any) -> Any:
    """`value` with every tensor in it computed."""
    if type(value) is Pending:
        promise = vars(value).get("_braze_promise", value)  # Another thread may be in a drain.
        if isinstance(promise, Tensor):
            return promise
        promise.stream.drain("a pending tensor was read from outside")
    elif isinstance(value, list | tuple):
        parts = [_materialized(each) for each in value]
        if any(new is not old for new, old in zip(parts, value, strict=True)):
            return parts if isinstance(value, list) else tuple(parts)
    elif isinstance(value, dict):
        return {name: _materialized(each) for name, each in value.items()}
    elif isinstance(value, slice):
        _materialized((value.start, value.stop, value.step))
    return value
