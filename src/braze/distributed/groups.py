"""Process groups, made as the settings say."""

import ctypes
from collections.abc import Sequence
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from braze import settings
from braze.errors import SettingError, StateError

Value = TypeVar("Value")

_LONGEST_WAIT = 1e9  # seconds; the backends count in nanoseconds


def load_library() -> None:
    """Make the symbols of the vendor's library, if one is set, visible to the backends."""
    current = settings.fix("comm_library")
    if current.comm_library is not None:
        try:
            ctypes.CDLL(str(current.comm_library), mode=ctypes.RTLD_GLOBAL)
        except OSError as error:
            raise SettingError(f"BRAZE_COMM_LIBRARY cannot be loaded: {error}") from None


def backend_for(device: torch.device) -> str:
    """The `torch.distributed` backend for tensors on `device`, with its library loaded."""
    load_library()
    name = (settings.current().comm_backend or dist.get_default_backend_for_device(device)).lower()
    if not dist.is_backend_available(name):
        present = [
            each for each in dist.Backend.backend_list[1:] if dist.is_backend_available(each)
        ]
        raise SettingError(
            f"BRAZE_COMM_BACKEND is {name!r}; this PyTorch has {', '.join(present) or 'none'}"
        )
    return name


def comm_timeout() -> timedelta:
    return timedelta(seconds=min(settings.current().comm_timeout, _LONGEST_WAIT))


def world() -> dist.ProcessGroup:
    group: dist.ProcessGroup | None = dist.group.WORLD
    if group is None:
        raise StateError("call torch.distributed.init_process_group first")
    return group


def own_group(
    partition: Sequence[Sequence[int]], backend: str, timeout: timedelta | None
) -> dist.ProcessGroup:
    """Make a group of each part, together with all other ranks, and return this rank's."""
    groups = [dist.new_group(list(ranks), timeout, backend) for ranks in partition]
    return next(group for group in groups if isinstance(group, dist.ProcessGroup))


def host_group(group: dist.ProcessGroup, timeout: timedelta | None) -> dist.ProcessGroup:
    """`group` if it runs on gloo, or else one of the same ranks that does. They all call this."""
    if "gloo" in dist.get_backend_config(group):
        return group
    ranks = dist.get_process_group_ranks(group)
    twin: dist.ProcessGroup = dist.new_group(ranks, timeout, "gloo", use_local_synchronization=True)
    return twin


def gather(value: Value, group: dist.ProcessGroup | None = None) -> list[Value]:
    """Every rank's `value`."""
    values = [value] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values
