"""Where ranks and devices are, and which of them are directly linked."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import torch

from braze.system import cpus, host

Links = Sequence[Sequence[bool]]
"""Row i says which others device i reaches directly. A link counts only if it goes both ways."""


class Place(NamedTuple):
    """A device, as one process sees it."""

    host: str
    cpus: frozenset[int]
    device: torch.device
    peers: frozenset[int]  # the accelerators whose memory it can access, by index


def locate(device: torch.device) -> Place:
    return Place(host.identity(), cpus.allowed(), device, _peers(device))


def _peers(device: torch.device) -> frozenset[int]:
    module = torch.get_device_module(device.type)
    if not hasattr(module, "can_device_access_peer"):
        return frozenset()
    others = (index for index in range(module.device_count()) if index != device.index)
    return frozenset(each for each in others if module.can_device_access_peer(device.index, each))


def links(places: Sequence[Place]) -> list[list[bool]]:
    """Processes on a host's CPU are linked by its memory, and accelerators by peer access."""

    def reaches(first: Place, second: Place) -> bool:
        if (first.host, first.device.type) != (second.host, second.device.type):
            return False
        return first.device == second.device or second.device.index in first.peers

    return [[reaches(first, second) for second in places] for first in places]


def linked_groups(matrix: Links) -> list[list[int]]:
    """Split the devices into groups in which every pair is linked, taking the largest first."""

    def largest(chosen: list[int], candidates: list[int], best: list[int]) -> list[int]:
        best = max(best, chosen, key=len)
        for place, first in enumerate(candidates):
            if len(chosen) + len(candidates) - place <= len(best):
                break
            later = [n for n in candidates[place + 1 :] if matrix[first][n] and matrix[n][first]]
            best = largest([*chosen, first], later, best)
        return best

    groups, left = [], list(range(len(matrix)))
    while left:
        groups.append(largest([], left, []))
        left = [each for each in left if each not in groups[-1]]
    return sorted(groups)


def arrange(matrix: Links, size: int) -> list[list[int]]:
    """Teams of `size`, each within a linked group as far as the groups' sizes allow."""
    groups = linked_groups(matrix)
    whole = (group[: len(group) - len(group) % size] for group in groups)
    spare = (group[len(group) - len(group) % size :] for group in groups)
    order = list(chain(*whole, *spare))
    return [sorted(order[first : first + size]) for first in range(0, len(order), size)]


def cores(allowed: frozenset[int]) -> list[cpus.Core]:
    """The performance cores among these CPUs, node after node."""
    nodes = {cpu: node for node, members in cpus.numa_nodes().items() for cpu in members}
    return sorted(cpus.performance_cores(allowed), key=lambda core: nodes.get(min(core), 0))
