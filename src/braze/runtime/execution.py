"""Waiting for a device, seeding it, and sizing a launch for it."""

from typing import NamedTuple

import torch
from torch.overrides import handle_torch_function, has_torch_function

from braze.errors import ArgumentError
from braze.runtime.arithmetic import cdiv
from braze.runtime.devices import DeviceLike, properties, resolve_device
from braze.runtime.modules import module_of, on_device, wait_for

_WARPS_PER_BLOCK = 8
_BLOCKS_PER_UNIT = 8  # Enough to hide memory latency; more only add scheduling.


class Grid(NamedTuple):
    """A launch shape, for a kernel whose threads step through the items by `blocks * threads`."""

    blocks: int
    threads: int


def synchronize(device: DeviceLike = None) -> None:
    """Run what this thread has queued for fusion, then wait for the device to finish."""
    # Fusion is a function mode, which drains its queue before any call that it does not know.
    if has_torch_function((device,)):
        handle_torch_function(synchronize, (device,), device)
    else:
        wait_for(resolve_device(device))


def seed(value: int, device: DeviceLike = None) -> None:
    """Seed one device's random numbers, and no other's. Fusion is drained first."""
    if not isinstance(value, int) or not 0 <= value < 2**64:
        raise ArgumentError(f"a seed is an integer from 0 to 2**64 - 1, not {value!r}")
    if has_torch_function((device,)):
        handle_torch_function(seed, (device,), value, device)
        return
    device = resolve_device(device)
    with on_device(device):
        (torch.default_generator if device.type == "cpu" else module_of(device)).manual_seed(value)


def grid(items: int, device: DeviceLike = None) -> Grid:
    """Size a launch over `items`: blocks of whole warps, and no more than fill the device."""
    if not isinstance(items, int) or items < 0:
        raise ArgumentError(f"items is {items!r}; it must be an integer, at least 0")
    device = resolve_device(device)
    found = properties(device)
    if device.type == "cpu":
        return Grid(min(items, found.compute_units or 1), 1)
    warp = found.warp_size or 1
    most_warps = min(_WARPS_PER_BLOCK, (found.threads_per_block or warp * _WARPS_PER_BLOCK) // warp)
    threads = warp * max(min(cdiv(items, warp), most_warps), 1)
    blocks = cdiv(items, threads)
    if found.compute_units:
        blocks = min(blocks, found.compute_units * _BLOCKS_PER_UNIT)
    return Grid(blocks, threads)
