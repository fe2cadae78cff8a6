"""Dense 3D convolution, as a sparse one in which every voxel is present."""

from functools import lru_cache

import torch
from torch import Tensor, nn

from braze.ops.sparse import sparse_conv
from braze.sparse.maps import submanifold_map
from braze.sparse.voxels import Voxels


@lru_cache(maxsize=1)  # Consecutive layers work on one grid.
def _full_map(grid: tuple[int, ...], kernel_size: tuple[int, ...]) -> Tensor:
    voxels = Voxels(torch.ones(grid, dtype=torch.bool).nonzero())
    return voxels.derive(submanifold_map, kernel_size, (1, 1, 1))


class GridConv3d(nn.Conv3d):
    """An `nn.Conv3d` that keeps the grid's size. Its result has the channels last in memory."""

    @staticmethod
    def can_replace(layer: nn.Module) -> bool:
        return (
            type(layer) is nn.Conv3d
            and layer.stride == layer.dilation == (1, 1, 1)
            and (layer.groups, layer.padding_mode) == (1, "zeros")
            and layer.padding == tuple((size - 1) / 2 for size in layer.kernel_size)
        )

    def forward(self, input: Tensor) -> Tensor:
        voxels = input.movedim(1, -1)
        grid = voxels.shape[:-1]
        weight = self.weight.movedim(1, -1).flatten(1, 3)
        neighbours = _full_map(grid, self.kernel_size)
        rows = sparse_conv(voxels.flatten(0, 3), weight, neighbours, self.bias)
        return rows.view(*grid, -1).movedim(-1, 1)
