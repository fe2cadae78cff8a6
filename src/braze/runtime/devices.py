"""Which devices are present, which one a name means, and what it can do.

A device's id is a `torch.device`: its type and index, and hashable.
"""

from dataclasses import replace

import torch

from braze import settings
from braze.errors import ArgumentTypeError, DeviceError
from braze.runtime.mapping import mapped_bytes
from braze.runtime.modules import accelerator_types, module_of, on_device
from braze.runtime.probe import DeviceProperties, probe_accelerator, probe_cpu
from braze.runtime.processor import free_memory

DeviceLike = str | torch.device | None
"""A device, its name, "auto", or None for the device setting."""

_CPU = torch.device("cpu")
_described: set[torch.device] = set()  # Known to be present. Launchers ask often.


def list_devices() -> list[torch.device]:
    """Return the CPU, then each visible accelerator that PyTorch can use."""
    present = [
        torch.device(kind, index)
        for kind in accelerator_types()
        for index in range(getattr(torch, kind).device_count())
    ]
    visible = settings.fix("visible_devices").visible_devices
    if visible is None:
        return [_CPU, *present]
    for index in set(visible) - {device.index for device in present}:
        raise DeviceError(
            f"BRAZE_VISIBLE_DEVICES names accelerator {index}, which is absent. "
            f"Present: {_listed([_CPU, *present])}."
        )
    return [_CPU, *(each for i in dict.fromkeys(visible) for each in present if each.index == i)]


def resolve_device(name: DeviceLike = None) -> torch.device:
    """Return the present device that `name` means. "auto" is the accelerator with most room."""
    if name is None:
        name = settings.current().device
    if not isinstance(name, str | torch.device):
        raise ArgumentTypeError(f"A device is a name such as 'cpu' or 'cuda:0', not {name!r}.")
    wanted = str(name).strip().lower()
    if wanted in {"cpu", "cpu:0"}:  # Asking for the CPU wakes no driver.
        return _CPU
    present = list_devices()
    if wanted == "auto":
        return max(present[1:], key=free_bytes, default=_CPU)
    matches = [device for device in present if wanted in {device.type, str(device)}]
    if not matches:
        raise DeviceError(f"There is no device {wanted!r}. Present: {_listed(present)}.")
    if len(matches) == 1:
        return matches[0]
    current = module_of(matches[0]).current_device()
    return next((device for device in matches if device.index == current), matches[0])


def free_bytes(device: torch.device) -> int:
    """Return how much more memory could be allocated on a device."""
    if device.type in {"cpu", "mps"}:  # Apple's GPU shares the host's memory.
        return max(free_memory() - mapped_bytes(), 0)  # The system counts mapped weights as free.
    module = module_of(device)
    with on_device(device):
        allocated = int(module.memory_allocated())
        if hasattr(module, "mem_get_info"):
            return int(module.mem_get_info()[0] + module.memory_reserved() - allocated)
    total = probe_accelerator(device).total_memory
    if total is None:
        raise DeviceError(f"{device} does not report its memory.")
    return total - allocated


def properties(device: DeviceLike = None) -> DeviceProperties:
    """Return a device's figures, with the compute_units and warp_size settings applied."""
    if not isinstance(device, torch.device) or device not in _described:
        device = resolve_device(device)
        _described.add(device)
    current = settings.current()
    found = probe_cpu() if device.type == "cpu" else probe_accelerator(device)
    if current.compute_units and device.type != "cpu":
        found = replace(found, compute_units=current.compute_units)
    return replace(found, warp_size=current.warp_size) if current.warp_size else found


def _listed(devices: list[torch.device]) -> str:
    return ", ".join(map(str, devices))
