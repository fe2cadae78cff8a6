"""The voxeliser under the names that data loaders use, with `cumm.tensorview`."""

from torch import Tensor

from braze.sparse.spconv.pytorch.utils import PointToVoxel

__all__ = ["Point2VoxelCPU1d", "Point2VoxelCPU2d", "Point2VoxelCPU3d", "Point2VoxelCPU4d"]


class Point2VoxelCPU(PointToVoxel):
    """Its number of axes is that of `vsize_xyz`."""

    def point_to_voxel(self, points: Tensor, clear_voxels: bool = True) -> tuple[Tensor, ...]:
        return self(points, clear_voxels)

    def point_to_voxel_empty_mean(
        self, points: Tensor, clear_voxels: bool = True
    ) -> tuple[Tensor, ...]:
        return self(points, clear_voxels, empty_mean=True)


Point2VoxelCPU1d = Point2VoxelCPU2d = Point2VoxelCPU3d = Point2VoxelCPU4d = Point2VoxelCPU
