"""PyTorch's device modules, such as `torch.cuda`, or the `torch.musa` that a vendor registers."""

import contextlib
from typing import Any

import torch

_BUILT_IN = ("cuda", "xpu", "mps")


def accelerator_types() -> list[str]:
    """Return the kinds of accelerator that are ready for use, a vendor's first."""
    registered = torch.accelerator.current_accelerator()
    kinds = dict.fromkeys([registered.type, *_BUILT_IN] if registered else _BUILT_IN)
    return [kind for kind in kinds if hasattr(torch, kind) and getattr(torch, kind).is_available()]


def module_of(device: torch.device) -> Any:
    """Return the module that drives a device."""
    return getattr(torch, device.type)


def on_device(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Make a device current within a block: many of a module's calls act on the current one."""
    if device.type in {"cpu", "mps"}:  # There is only one.
        return contextlib.nullcontext()
    guard: contextlib.AbstractContextManager[object] = module_of(device).device(device.index)
    return guard
