"""`braze.fuse`, as a block and as a wrapper."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar, overload

from torch import nn

from braze.errors import ArgumentTypeError
from braze.fusion.capture.blocks import call_faster_way, call_module, eager_block
from braze.fusion.capture.contest import Contests
from braze.fusion.plan.protocol import Builder
from braze.fusion.report import Report
from braze.nn import quantize

Target = TypeVar("Target", bound=Callable[..., Any])


@overload
def fuse(*, builders: Sequence[Builder] = ()) -> AbstractContextManager[Report]: ...
@overload
def fuse(
    target: Target, *, quantization: str | None = None, builders: Sequence[Builder] = ()
) -> Target: ...
def fuse(
    target: Any = None, *, quantization: str | None = None, builders: Sequence[Builder] = ()
) -> Any:
    """Fuse the PyTorch code of a `with` block, which gives a report; or wrap a model or function.

    With `quantization`, the model is first quantised in place. `builders` compete with Braze's.
    """
    if not isinstance(builders, Sequence) or not all(isinstance(x, Builder) for x in builders):
        raise ArgumentTypeError("builders must be a list of braze.fusion.Builder instances")
    if isinstance(target, nn.Module):
        if quantization is not None:
            quantize(target, quantization, convolutions=True)
        return FusedModule(target, builders)
    if quantization is not None:
        raise ArgumentTypeError("quantization needs a model: fuse(model, quantization=...)")
    if target is None:
        return eager_block(builders)
    if not callable(target):
        raise ArgumentTypeError(f"fuse takes a model or a function, not {type(target).__name__}")
    return _always_fused(target, builders) if builders else _fused_if_faster(target)


def _always_fused(function: Callable[..., Any], builders: Sequence[Builder]) -> Callable[..., Any]:
    @functools.wraps(function, updated=())
    def fused(*args: Any, **kwargs: Any) -> Any:
        with eager_block(builders):
            return function(*args, **kwargs)

    return fused


def _fused_if_faster(function: Callable[..., Any]) -> Callable[..., Any]:
    name, contests = getattr(function, "__name__", type(function).__name__), Contests()

    @functools.wraps(function, updated=())
    def fused(*args: Any, **kwargs: Any) -> Any:
        return call_faster_way(function, args, kwargs, name, contests, eager_block)

    return fused


class FusedModule(nn.Module):
    """Calls `module` under fusion. Other attributes are the module's, and `generate` fuses too."""

    def __init__(self, module: nn.Module, builders: Sequence[Builder]) -> None:
        super().__init__()
        vars(self).update(_builders=builders, training=module.training)
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        module = self._modules["module"]
        assert module is not None
        if not self._builders:
            return call_module(module, module, args, kwargs, eager_block)
        with eager_block(self._builders):
            return module(*args, **kwargs)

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
        # A method such as `generate` takes any time, so each call of the model in it is judged.
        return _always_fused(found, self._builders) if is_method else found
