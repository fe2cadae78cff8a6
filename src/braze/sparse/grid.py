"""Where a tensor's voxels lie, and the way back to the voxels that they were made from."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from braze.sparse.triples import Triple
from braze.sparse.voxels import Voxels


class Origin(NamedTuple):
    """The grid before a downsample or a regular convolution, and that layer's sizes."""

    grid: "Grid"
    sizes: tuple[Triple, ...]


@dataclass(frozen=True)
class Grid:
    """Voxels within an `extent`.

    Origins belong here and not to `Voxels`: a fine set holds its coarse one, so a link back
    would make a cycle, and keep large maps alive until a garbage collection.
    """

    voxels: Voxels
    extent: Triple
    origins: Mapping[Hashable, Origin] = field(default_factory=dict)

    @staticmethod
    def around(voxels: Voxels) -> "Grid":
        """The smallest grid that holds `voxels`."""
        return Grid(voxels, voxels.extent)

    def with_coords(self, coords: Tensor) -> "Grid":
        """This grid if `coords` are its own. Other voxels keep only the batch size and extent."""
        if self.voxels.matches(coords):
            return self
        if self.voxels.matches(coords.to(self.voxels.coords.device)):
            return self.to(coords.device)
        voxels = Voxels(coords, self.voxels.batch_size)
        return Grid(voxels, tuple(map(max, self.extent, voxels.extent)))

    def to(self, device: torch.device) -> "Grid":
        """This grid and its origins, on another device."""
        origins = {
            key: Origin(grid.to(device), sizes) for key, (grid, sizes) in self.origins.items()
        }
        return Grid(self.voxels.to(device), self.extent, origins)
