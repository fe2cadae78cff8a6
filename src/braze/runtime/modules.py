"""PyTorch's device modules, such as `torch.cuda`, or the `torch.musa` that a vendor registers."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from braze.errors import BrazeError, DeviceError

_BUILT_IN = ("cuda", "xpu", "mps")


def accelerator_types() -> list[str]:
    """Return the kinds of accelerator that are ready for use, a vendor's first."""
    registered = torch.accelerator.current_accelerator()
    kinds = dict.fromkeys([registered.type, *_BUILT_IN] if registered else _BUILT_IN)
    return [kind for kind in kinds if hasattr(torch, kind) and getattr(torch, kind).is_available()]


def module_of(device: torch.device) -> Any:
    """Return the module that drives a device."""
    return getattr(torch, device.type)


@contextlib.contextmanager
def on_device(device: torch.device) -> Iterator[None]:
    """Make a device current within a block, where its failures become `DeviceError`s.

    Many of a module's calls act on the current device, whatever they are given.
    """
    is_alone = device.type in {"cpu", "meta", "mps"}
    try:
        with contextlib.nullcontext() if is_alone else module_of(device).device(device.index):
            yield
    except BrazeError:
        raise
    except RuntimeError as error:
        raise DeviceError(f"{device} failed: {error}") from error


def wait_for(device: torch.device) -> None:
    """Return when a device has done all that it was given."""
    with on_device(device):
        module_of(device).synchronize()
