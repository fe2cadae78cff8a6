"""Allocating, copying and filling. Each call acts on its own device, whichever is current."""

from collections.abc import Sequence
from typing import NamedTuple

import psutil
import torch
from torch import Tensor

from braze.errors import ArgumentError, ArgumentTypeError
from braze.runtime import memory
from braze.runtime.devices import DeviceLike, free_bytes, properties, resolve_device
from braze.runtime.modules import module_of, on_device, wait_for


class MemoryUsage(NamedTuple):
    """Bytes. `used` is this process's: its tensors, or on the CPU all its resident memory."""

    used: int
    free: int
    total: int | None


def allocate(
    shape: Sequence[int], dtype: torch.dtype, device: DeviceLike = None, *, alignment: int = 64
) -> Tensor:
    """Return an uninitialised tensor whose address is a multiple of `alignment` bytes."""
    if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
        raise ArgumentError(f"alignment is {alignment!r}; it must be a power of two")
    device = resolve_device(device)
    nbytes = memory.size_in_bytes(shape, dtype)
    with on_device(device):
        tensor = memory.allocate(shape, dtype, device)
        if tensor.data_ptr() % alignment == 0:
            return tensor
        del tensor  # There may not be room for both.
        room = memory.allocate((nbytes + alignment,), torch.uint8, device)
        start = -room.data_ptr() % alignment
        return room[start : start + nbytes].view(dtype).view(tuple(shape))


def memory_usage(device: DeviceLike = None) -> MemoryUsage:
    """Return how much of a device's memory is in use, and how much is left."""
    device = resolve_device(device)
    module = module_of(device)
    with on_device(device):
        if device.type == "cpu":
            used = psutil.Process().memory_info().rss
        elif device.type == "mps":
            used = module.current_allocated_memory()
        else:
            used = module.memory_allocated()
    return MemoryUsage(int(used), free_bytes(device), properties(device).total_memory)


def copy(source: Tensor, destination: Tensor, *, blocking: bool = True) -> None:
    """Copy between any two devices. If not `blocking`, touch neither tensor until `synchronize`."""
    _check_tensor("source", source)
    _check_tensor("destination", destination)
    if (source.shape, source.dtype) != (destination.shape, destination.dtype):
        raise ArgumentError(
            f"source is {list(source.shape)} of {source.dtype}, "
            f"but destination is {list(destination.shape)} of {destination.dtype}"
        )
    device = source.device if destination.is_cpu else destination.device
    with on_device(device), torch.no_grad():
        destination.copy_(source, non_blocking=not blocking)
    if blocking:  # PyTorch does not wait for a copy that leaves the host out.
        wait_for(device)


def fill(tensor: Tensor, value: float) -> None:
    """Set every element to `value`."""
    _check_tensor("tensor", tensor)
    with on_device(tensor.device), torch.no_grad():
        tensor.fill_(value)


def _check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise ArgumentTypeError(f"{name} must be a tensor, not {type(value).__name__}")
