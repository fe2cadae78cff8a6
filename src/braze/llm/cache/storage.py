"""The cache's memory, and a layer's view of it."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from braze.llm.cache.spec import CacheSpec, Retention
from braze.runtime.arithmetic import round_up
from braze.runtime.memory import ALIGNMENT, allocate

Tensors = tuple[torch.Tensor, ...]
"""A tensor [pages, *shape] for each shape of a layer's spec."""


class PagedCache(NamedTuple):
    """What a step gives a layer whose spec is `paged`."""

    tensors: Tensors
    page_table: torch.Tensor  # [sequences, pages]; entries before the window mean nothing
    slots: torch.Tensor  # [tokens]: page * PAGE_SIZE + offset


class RecurrentCache(NamedTuple):
    """What a step gives a layer whose spec is `recurrent`. A source may be its own target."""

    tensors: Tensors
    sources: torch.Tensor  # [sequences]: the page of the state before the step, or -1 for zeros
    targets: torch.Tensor  # [sequences]: the page for the state after it


LayerCache = PagedCache | RecurrentCache | None


def page_bytes(specs: Iterable[CacheSpec | None]) -> dict[Retention, int]:
    """The size of a page in each pool. It holds all the layers that use that pool."""
    sizes: dict[Retention, int] = {}
    for spec in filter(None, specs):
        own = sum(_aligned_bytes(*each) for each in spec.tensors)
        sizes[spec.retention] = sizes.get(spec.retention, 0) + own
    return sizes


def allocate_cache(
    specs: Sequence[CacheSpec | None], pages: Mapping[Retention, int], device: torch.device
) -> list[Tensors]:
    """Each layer's tensors. A page's layers lie together, so unused pages are never touched."""
    unassigned = {
        retention: allocate((pages[retention], size), torch.uint8, device)
        for retention, size in page_bytes(specs).items()
    }

    def carve(spec: CacheSpec, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        memory = unassigned[spec.retention]
        unassigned[spec.retention] = memory[:, _aligned_bytes(shape, dtype) :]
        return memory.view(dtype)[:, : math.prod(shape)].view(len(memory), *shape)

    return [tuple(carve(spec, *each) for each in spec.tensors) if spec else () for spec in specs]


def _aligned_bytes(shape: tuple[int, ...], dtype: torch.dtype) -> int:
    return round_up(math.prod(shape) * dtype.itemsize, ALIGNMENT)
