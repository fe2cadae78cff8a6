"""Which PyTorch devices are present, and which one a name means."""

import torch

from braze import settings
from braze.errors import ArgumentTypeError, DeviceError
from braze.runtime.processor import free_memory

_CPU = torch.device("cpu")


def list_devices() -> list[torch.device]:
    """Return the CPU, then each accelerator that PyTorch can use."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return [_CPU]
    count = torch.accelerator.device_count()
    return [_CPU, *(torch.device(accelerator.type, index) for index in range(count))]


def free_bytes(device: torch.device) -> int:
    """Return how much more memory could be allocated on a device."""
    if device.type in {"cpu", "mps"}:  # Apple's GPU shares the host's memory.
        return free_memory()
    free, _ = torch.accelerator.get_memory_info(device)
    pooled = torch.accelerator.memory_reserved(device) - torch.accelerator.memory_allocated(device)
    return free + pooled


def resolve_device(name: str | torch.device | None = None) -> torch.device:
    """Return the present device that `name` means. None stands for the device setting."""
    if name is None:
        name = settings.current().device
    if not isinstance(name, str | torch.device):
        raise ArgumentTypeError(f"A device is a name such as 'cpu' or 'cuda:0', not {name!r}.")
    wanted = str(name).strip().lower()
    if wanted in {"cpu", "cpu:0"}:  # Asking for the CPU wakes no driver.
        return _CPU
    present = list_devices()
    accelerators = present[1:]
    if wanted == "auto":
        return max(accelerators, key=free_bytes, default=_CPU)
    if accelerators and wanted == accelerators[0].type:
        return accelerators[torch.accelerator.current_device_index()]
    for device in accelerators:
        if str(device) == wanted:
            return device
    raise DeviceError(f"There is no device {wanted!r}. Present: {', '.join(map(str, present))}.")
