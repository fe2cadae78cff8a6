"""`braze.fuse`, as a block and as a wrapper."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar, overload

from torch import nn

from braze.errors import ArgumentTypeError, warn_once
from braze.fusion import internals
from braze.fusion.capture.mode import Capture, active
from braze.fusion.capture.patches import patched
from braze.fusion.capture.stream import Stream
from braze.fusion.plan.protocol import Builder
from braze.fusion.report import Report

Target = TypeVar("Target", bound=Callable[..., Any])


@overload
def fuse(*, builders: Sequence[Builder] = ()) -> AbstractContextManager[Report]: ...
@overload
def fuse(target: Target, *, builders: Sequence[Builder] = ()) -> Target: ...
def fuse(target: Any = None, *, builders: Sequence[Builder] = ()) -> Any:
    """Fuse the PyTorch code of a `with` block, which gives a report; or wrap a model or function.

    `builders` compete with Braze's own.
    """
    if not isinstance(builders, Sequence) or not all(isinstance(x, Builder) for x in builders):
        raise ArgumentTypeError("builders must be a list of braze.fusion.Builder instances")
    if target is None:
        return _eager_block(builders)
    if isinstance(target, nn.Module):
        return FusedModule(target, builders)
    if not callable(target):
        raise ArgumentTypeError(f"fuse takes a model or a function, not {type(target).__name__}")
    return _wrapped(target, builders)


def _wrapped(function: Callable[..., Any], builders: Sequence[Builder]) -> Callable[..., Any]:
    @functools.wraps(function, updated=())
    def fused(*args: Any, **kwargs: Any) -> Any:
        with _eager_block(builders):
            return function(*args, **kwargs)

    return fused


class FusedModule(nn.Module):
    """Calls `module` under fusion. Other attributes are the module's, and `generate` fuses too."""

    def __init__(self, module: nn.Module, builders: Sequence[Builder]) -> None:
        super().__init__()
        vars(self).update(_builders=builders, training=module.training)
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with _eager_block(self._builders):
            return self.module(*args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.load_state_dict(*args, **kwargs)

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        """Put back the `module.` prefix that `state_dict` omits, for a parent's load."""
        keys = [key for key in state_dict if key.startswith(prefix)]
        state_dict.update({f"{prefix}module.{x[len(prefix) :]}": state_dict.pop(x) for x in keys})
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "module" or name in vars(self) or hasattr(type(self), name):
            super().__setattr__(name, value)
        else:
            setattr(self.module, name, value)

    def __getattr__(self, name: str) -> Any:
        if name == "module" or name.startswith("__"):
            return super().__getattr__(name)
        found = getattr(self.module, name)
        is_method = getattr(found, "__self__", None) is self.module
        return _wrapped(found, self._builders) if is_method else found


@contextmanager
def _eager_block(builders: Sequence[Builder]) -> Iterator[Report]:
    with patched(), block(builders) as report:
        yield report


@contextmanager
def block(builders: Sequence[Builder], is_traced: bool = False) -> Iterator[Report]:
    report = Report()
    if missing := internals.missing():
        warn_once(f"this PyTorch lacks {', '.join(missing)}, so braze.fuse runs code unfused")
        yield report
    elif (capture := active.capture) is not None:
        # A second mode would see each call twice, so the one in force changes streams.
        outer = capture.stream
        outer.drain("a block began")
        try:
            with capture.using(Stream(report, (*outer.builders, *builders), is_traced)):
                yield report
        finally:
            outer.report.include(report)
    else:
        stream = Stream(report, builders, is_traced)
        active.capture = capture = Capture(stream)
        try:
            with capture, capture.using(stream):
                yield report
        finally:
            active.capture = None
