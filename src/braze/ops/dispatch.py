"""Choosing a backend for a call, and giving it outputs that are safe to write."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from braze import settings
from braze.backends.base import Backend, PackedWeight
from braze.backends.base.calls import Call, VarlenAttention
from braze.backends.reference import compute
from braze.errors import ArgumentError, StateError, warn_once
from braze.ops import checks, layout
from braze.ops.plugins import Overlay
from braze.ops.selection import REFERENCE, backend_names, choose, describe
from braze.runtime.graph import is_recording
from braze.runtime.memory import prefer_huge_pages
from braze.runtime.tracing import is_tracing, is_transforming, refuse_tracing

_log = logging.getLogger("braze")

_watchers: ContextVar[set[str] | None] = ContextVar("watchers", default=None)


def packer_for(weight: Tensor) -> Backend:
    """The backend that lays out this matrix."""
    refuse_tracing()
    return REFERENCE if weight.dtype == torch.float64 else backend_for(weight.device)


def backend_for(device: torch.device) -> Backend:
    """The backend that the settings give this device, under any plugin's single kernels."""
    backend = choose(settings.current().backend, device).backend
    if (names := _watchers.get()) is not None:
        names.add(backend.name)
    return backend


def describe_backends() -> dict[str, str]:
    """Each backend's description, by name."""
    return {name: describe(name) for name in backend_names()}


@contextmanager
def watch() -> Iterator[set[str]]:
    """Collect the names of the backends that run calls within a block."""
    names: set[str] = set()
    token = _watchers.set(names)
    try:
        yield names
    finally:
        _watchers.reset(token)


def is_watched() -> bool:
    """Whether a `watch` block is collecting."""
    return _watchers.get() is not None


class Output(NamedTuple):
    """One result of an operator, and the caller's buffer for it, if any."""

    name: str
    buffer: Tensor | None
    shape: tuple[int, ...]
    dtype: torch.dtype
    backend_shape: tuple[int, ...]


def run(call: Call, outputs: Sequence[Output], in_place: Sequence[Tensor] = ()) -> list[Tensor]:
    """Carry out `call`. A backend may write straight over the inputs listed as `in_place`."""
    if is_tracing():
        return _run_untraced(call, outputs, in_place)
    inputs, buffers = list(call.tensors()), []
    for output in outputs:
        if output.buffer is not None:
            _check_buffer(output.buffer, output)
            buffers.append(output.buffer)
    tensors = inputs + buffers
    device = _common_device([*tensors, *call.packed_weights()])
    if torch.is_grad_enabled() and True in [tensor.requires_grad for tensor in tensors]:
        return _run_with_gradients(call, outputs)
    if is_transforming() and any(map(_is_transformed, tensors)):
        return _run_with_gradients(call, outputs)

    current = settings.current()
    backend = _backend_for_call(call, tensors, device, current)
    results, targets, detours = [], [], []
    for output in outputs:
        result = output.buffer
        target = None if result is None else _direct(result, output, inputs, in_place)
        if result is None or target is None:
            dtype = output.dtype if result is None else result.dtype
            fresh = prefer_huge_pages(torch.empty(output.shape, dtype=dtype, device=device))
            same_shape = output.shape == output.backend_shape
            target = fresh if same_shape else fresh.view(output.backend_shape)
            if result is None:
                result = fresh
            else:
                detours.append((fresh, result))
        targets.append(target)
        results.append(result)
    backend.run(call, targets)
    for source, destination in detours:
        layout.copy(source, destination)
    if buffers:  # Autograd must learn that values which it may have saved have changed.
        torch.autograd.graph.increment_version(buffers)
    if (names := _watchers.get()) is not None:
        names.add(backend.name)
    if current.debug:
        _log.debug("%s ran on the %s backend", type(call).__name__, backend.name)
        _warn_of_nan(call, results)
    return results


def _backend_for_call(
    call: Call, tensors: Sequence[Tensor], device: torch.device, current: settings.Settings
) -> Backend | Overlay:
    backend, overlay = choose(current.backend, device)
    if type(call) is VarlenAttention and current.varlen_attention == "sdpa":
        return REFERENCE
    is_wide = torch.float64 in [tensor.dtype for tensor in tensors]
    if overlay is not None and not is_wide and overlay.takes(call):
        return overlay
    if backend is REFERENCE:
        return backend
    if reason := "computes in float32, not float64" if is_wide else backend.declines(call):
        warn_once(f"the {backend.name} backend {reason}; using plain PyTorch for such calls")
        return REFERENCE
    return backend


def _warn_of_nan(call: Call, results: Sequence[Tensor]) -> None:
    if not all(result.isfinite().all() for result in results):
        warn_once(f"a {type(call).__name__} call gave NaN or infinity")


def _check_buffer(buffer: Tensor, output: Output) -> None:
    dtypes = checks.FLOATS if output.dtype.is_floating_point else checks.INDICES
    allowed = dtypes if output.dtype in dtypes else (output.dtype,)
    checks.tensor(output.name, buffer, allowed, output.shape)
    if layout.repeats_elements(buffer):
        raise ArgumentError(f"{output.name} has strides that repeat elements")


def _common_device(arguments: Sequence[Tensor | PackedWeight]) -> torch.device:
    devices = {argument.device for argument in arguments}
    if len(devices) > 1:
        names = " and ".join(sorted(map(str, devices)))
        raise ArgumentError(f"the arguments must be on one device, not on {names}")
    return devices.pop()


def _direct(
    buffer: Tensor, output: Output, inputs: Sequence[Tensor], in_place: Sequence[Tensor]
) -> Tensor | None:
    """The view of `buffer` for the backend to write, unless writing could spoil an input."""
    target = layout.view_as(buffer, output.backend_shape)
    if target is None:
        return None
    written = layout.byte_range(target)
    for tensor in inputs:
        if layout.may_overlap(written, layout.byte_range(tensor)) and not (
            any(tensor is each for each in in_place) and layout.is_same_view(target, tensor)
        ):
            return None
    return target


def _run_untraced(
    call: Call, outputs: Sequence[Output], in_place: Sequence[Tensor]
) -> list[Tensor]:
    """For operators that are not registered. Only `torch.compile` can leave a gap in its graph."""
    if not torch.compiler.is_dynamo_compiling():
        refuse_tracing()
    return torch.compiler.disable(run)(call, outputs, in_place)  # type: ignore[no-any-return,no-untyped-call]


def _is_transformed(tensor: Tensor) -> bool:
    is_wrapped: bool = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return is_wrapped or forward_ad.unpack_dual(tensor).tangent is not None  # type: ignore[no-untyped-call]


def _run_with_gradients(call: Call, outputs: Sequence[Output]) -> list[Tensor]:
    if is_recording():
        raise StateError("a call that needs gradients cannot be recorded; use torch.no_grad()")
    if any(output.buffer is not None for output in outputs):
        raise ArgumentError("out= cannot be used when an argument needs a gradient")
    return [
        result.reshape(output.shape).to(output.dtype)
        for output, result in zip(outputs, compute(call), strict=True)
    ]
