"""A checked set of coordinates, which owns all that is derived from it."""

from collections.abc import Callable, Hashable
from itertools import pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor

from braze.backends.base.sparse_calls import AXIS_BITS, GRID_SIZE, voxel_keys
from braze.errors import ArgumentError
from braze.ops import checks
from braze.runtime.graph import unobserved

T = TypeVar("T")

# Every item costs memory even when empty, so a wild batch index must not be believed.
MOST_ITEMS = 1 << 24
_INTEGERS = (torch.int32, torch.int64, torch.int16, torch.int8, torch.uint8)


class Voxels:
    """Distinct voxels, with each item's rows together. It never changes, so nothing goes stale.

    Its tensors are its own, and ordinary ones even in inference mode: a later backward pass may
    need them.
    """

    def __init__(self, coords: Tensor, batch_size: int | None = None) -> None:
        checks.tensor("coords", coords, _INTEGERS, ("voxels", 4))
        last_item, *corner = _check_range(coords)
        self.batch_size = last_item + 1 if batch_size is None else batch_size
        if self.batch_size <= last_item:
            raise ArgumentError(
                f"coords has batch index {last_item}, but the batch size is {self.batch_size}"
            )
        self.extent = tuple(each + 1 for each in corner)
        with torch.inference_mode(False):
            self.coords = coords.to(torch.int32, copy=True, memory_format=torch.contiguous_format)
            self.items = self.coords[:, 0].long()
            _check_order(self.coords, self.items)
            numbers = torch.arange(self.batch_size + 1, device=coords.device)
            self.starts = torch.searchsorted(self.items, numbers)
        self.layout = [slice(*bounds) for bounds in pairwise(self.starts.tolist())]
        self._derived: dict[Hashable, Any] = {}

    def __len__(self) -> int:
        return len(self.coords)

    def __reduce__(self) -> tuple[Any, ...]:
        return Voxels, (self.coords, self.batch_size)  # What is derived is large, and made again.

    def matches(self, coords: Tensor) -> bool:
        """Whether `coords` are these, in this order and on this device."""
        if coords.device != self.coords.device:
            return False
        return coords.is_meta or torch.equal(coords, self.coords)

    def to(self, device: torch.device) -> "Voxels":
        """These voxels on another device, with no need to check them again."""
        moved = object.__new__(Voxels)
        with torch.inference_mode(False):
            for name, value in vars(self).items():
                setattr(moved, name, value.to(device) if isinstance(value, Tensor) else value)
        moved._derived = {}
        return moved

    def derive(self, make: Callable[..., T], *arguments: Hashable) -> T:
        """`make(self, *arguments)`, computed once."""
        key = (make, *arguments)
        if key not in self._derived:
            with torch.inference_mode(False), unobserved():
                self._derived[key] = make(self, *arguments)
        result: T = self._derived[key]
        return result


def coords_of(keys: Tensor) -> Tensor:
    """The inverse of `voxel_keys`."""
    axes = (keys >> shift * AXIS_BITS & GRID_SIZE - 1 for shift in (2, 1, 0))
    return torch.stack((keys >> 3 * AXIS_BITS, *axes), 1)


def _check_range(coords: Tensor) -> list[int]:
    """The largest value in each column, or -1 if there are no rows."""
    if not len(coords):
        return [-1] * 4
    extremes = torch.stack([torch.stack(torch.aminmax(column)) for column in coords.unbind(1)])
    names, limits = ("batch index", "x", "y", "z"), (MOST_ITEMS, *[GRID_SIZE] * 3)
    for name, limit, (low, high) in zip(names, limits, extremes.tolist(), strict=True):
        if low < 0:
            raise ArgumentError(f"coords has a negative {name}, {low}")
        if high >= limit:
            raise ArgumentError(f"coords has {name} {high}, out of the range 0 to {limit - 1}")
    return extremes[:, 1].tolist()


def _check_order(coords: Tensor, items: Tensor) -> None:
    keys = voxel_keys(coords)
    if (keys[1:] > keys[:-1]).all():
        return
    if len(falls := (items[1:] < items[:-1]).nonzero()):
        row = int(falls[0]) + 1
        raise ArgumentError(
            f"coords must be sorted by batch index, but row {row} has {int(items[row])} after "
            f"{int(items[row - 1])}"
        )
    keys, rows = keys.sort(stable=True)
    if len(repeats := (keys[1:] == keys[:-1]).nonzero()):
        first, second = rows[int(repeats[0]) :][:2].tolist()
        raise ArgumentError(
            f"coords has duplicate voxels: rows {first} and {second} are {coords[first].tolist()}"
        )
