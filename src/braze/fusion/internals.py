"""The private parts of PyTorch that fusion needs. Without them, code runs unfused."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, reduce
from typing import Any, TypeVar

import torch
from torch import Tensor, UntypedStorage
from torch.autograd import forward_ad

from braze.fusion.layout import Layout
from braze.runtime.tracing import is_tracing

T = TypeVar("T", bound=Tensor)

_C: Any = torch._C
_NEEDED = (
    "Tensor._make_wrapper_subclass",
    "Tensor._use_count",
    "_C.DisableTorchFunction",
    "_C.DisableTorchFunctionSubclass",
    "_C._DisableAutocast",
    "_C._DisableFuncTorch",
    "_C._DisableTorchDispatch",
    "_C._InferenceMode",
    "_C._are_functorch_transforms_active",
    "_C._is_any_autocast_enabled",
    "_C._is_fwd_grad_enabled",
    "_C._len_torch_dispatch_stack",
    "_C._len_torch_function_stack",
    "_C._get_function_stack_at",
    "_C._get_tracing_state",
    "_C._pop_torch_function_stack",
    "_C._push_on_torch_function_stack",
    "_C._set_throw_on_mutable_data_ptr",
    "_C._set_tracing_state",
    "_C._storage_Use_Count",
    "_C._swap_tensor_impl",
    "autograd.forward_ad._current_level",
)


@cache
def missing() -> list[str]:
    """The names that this PyTorch lacks."""

    def find(owner: Any, name: str) -> Any:
        return getattr(owner, name, None)

    return [name for name in _NEEDED if reduce(find, name.split("."), torch) is None]


def placeholder(kind: type[T], layout: Layout, device: torch.device) -> T:
    """A tensor with no memory. Taking its pointer raises."""
    shape, strides, dtype, offset = layout
    tensor: T = Tensor._make_wrapper_subclass(
        kind, shape, strides, offset, None, dtype, torch.strided, device
    )
    _C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def swap(first: Tensor, second: Tensor) -> None:
    """Exchange everything but the identities and attributes of two tensors."""
    _C._swap_tensor_impl(first, second)
    first.__class__, second.__class__ = second.__class__, first.__class__


def storage_holders(storage: UntypedStorage) -> int:
    """How many tensors use the storage."""
    return int(_C._storage_Use_Count(storage._cdata)) - 1


def is_held_by_cpp(tensor: Tensor) -> bool:
    """Whether anything besides its Python object refers to the tensor."""
    return bool(tensor._use_count() > 1)  # type: ignore[attr-defined]


without_overrides = getattr(_C, "DisableTorchFunction", nullcontext)
"""A context in which no mode or subclass sees calls."""


def inference_mode(is_enabled: bool) -> Any:
    """As `torch.inference_mode`, for a third of the time."""
    return _C._InferenceMode(is_enabled)


def without_subclasses() -> Any:
    return _C.DisableTorchFunctionSubclass()


@contextmanager
def unintercepted() -> Iterator[None]:
    """Disable overrides, and any autocast, transform, dispatch mode or tracer."""
    with without_overrides(), ExitStack() as stack:
        if obstacle() is not None:
            for context in (_C._DisableAutocast, _C._DisableFuncTorch, _C._DisableTorchDispatch):
                stack.enter_context(context())
            stack.callback(_C._set_tracing_state, _C._get_tracing_state())
            _C._set_tracing_state(None)
        yield


def obstacle() -> str | None:
    """What in PyTorch's state needs to see each operation as it happens, if anything."""
    if _C._is_any_autocast_enabled():
        return "autocast is on"
    if _C._len_torch_dispatch_stack() or _C._are_functorch_transforms_active() or is_tracing():
        return "a dispatch mode, transform or tracer is active"
    # Forward gradients are off inside an autograd Function, which marks the tensors it returns.
    is_in_function = not _C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    if is_in_function or forward_ad._current_level >= 0:
        return "autograd is tracking it"
    return None


def modes() -> list[object]:
    """This thread's function modes, the outermost first."""
    return [_C._get_function_stack_at(n) for n in range(_C._len_torch_function_stack())]


def pop_mode() -> None:
    _C._pop_torch_function_stack()


def push_mode(mode: object) -> None:
    _C._push_on_torch_function_stack(mode)


def is_above_a_mode() -> bool:
    """Whether a queued call would bypass a mode. A default device only changes factories."""
    depth: int = _C._len_torch_function_stack()
    return depth > 0 and type(_C._get_function_stack_at(depth - 1)).__name__ != "DeviceContext"
