"""From points to voxels, and back."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from braze.errors import ArgumentError
from braze.ops import checks
from braze.sparse.spconv.sites import indices_of, keys_of
from braze.sparse.triples import integer

_MOST_CELLS = 1 << 62


class PointToVoxel:
    """Groups points by their cell of a grid. Sizes are given as x, y, z; indices are z, y, x.

    Voxels come in the order of their first points, and keep their first points. Memory follows the
    points and not the grid. The work is done on the points' own device.
    """

    def __init__(
        self,
        vsize_xyz: Sequence[float],
        coors_range_xyz: Sequence[float],
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
        device: torch.device | str = "cpu",
    ) -> None:
        self.ndim, self.device = len(vsize_xyz), torch.device(device)
        if not self.ndim or len(coors_range_xyz) != 2 * self.ndim:
            raise ArgumentError("coors_range_xyz must hold a low, then a high, for each voxel size")
        self.num_point_features = integer("num_point_features", num_point_features, low=self.ndim)
        self.max_num_voxels = integer("max_num_voxels", max_num_voxels, low=1)
        self.max_num_points_per_voxel = integer(
            "max_num_points_per_voxel", max_num_points_per_voxel, low=1
        )
        # In float32, as spconv holds them, so that points on a cell's edge fall to the same side.
        numbers = [float(each) for each in (*vsize_xyz, *coors_range_xyz)]
        size, low, high = torch.tensor(numbers, dtype=torch.float32).view(3, -1).flip(1)
        cells = (((high - low) / size).double() + 0.5).floor().tolist()
        if not all(1 <= each < 2**31 for each in cells) or math.prod(cells) > _MOST_CELLS:
            raise ArgumentError(f"vsize_xyz and coors_range_xyz make a grid of {cells[::-1]} cells")
        self.vsize, self.coors_range = size.tolist(), [*low.tolist(), *high.tolist()]
        self.grid_size = [int(each) for each in cells]

    def __call__(
        self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[Tensor, ...]:
        """The first three results of `generate_voxel_with_id`."""
        return self.generate_voxel_with_id(pc, clear_voxels, empty_mean)[:3]

    @torch.no_grad()
    def generate_voxel_with_id(
        self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[Tensor, ...]:
        """Voxels [voxels, points, features], their indices and counts, and each point's voxel.

        A point that is outside the range, or past `max_num_voxels`, has voxel -1. Places with no
        point hold zero, or with `empty_mean` the mean of the voxel's points.
        """
        checks.floats("pc", pc, ("points", self.num_point_features))
        points, keys = self._cells(pc)
        keys, order = keys.sort(stable=True)
        points = points[order]
        distinct, group, counts = torch.unique_consecutive(
            keys, return_inverse=True, return_counts=True
        )
        starts = counts.cumsum(0) - counts
        kept = points[starts].argsort()[: self.max_num_voxels]
        numbers = torch.full_like(distinct, -1)
        numbers[kept] = torch.arange(len(kept), device=pc.device)
        voxel, place = numbers[group], torch.arange(len(keys), device=pc.device) - starts[group]

        most = self.max_num_points_per_voxel
        is_stored = (voxel >= 0) & (place < most)
        voxels = pc.new_zeros((len(kept), most, pc.shape[1]), dtype=torch.float32)
        voxels[voxel[is_stored], place[is_stored]] = pc[points[is_stored]].float()
        counts = counts[kept].clamp(max=most)
        if empty_mean:
            is_empty = torch.arange(most, device=pc.device) >= counts[:, None]
            means = voxels.sum(1) / counts[:, None]
            voxels = torch.where(is_empty[..., None], means[:, None], voxels)
        ids = keys.new_full((len(pc),), -1).index_copy_(0, points, voxel)
        return voxels, indices_of(distinct[kept], tuple(self.grid_size)), counts.int(), ids

    def _cells(self, pc: Tensor) -> tuple[Tensor, Tensor]:
        """The rows of the points that are in the grid, and their cells' keys."""
        places = pc[:, : self.ndim].flip(1).to(torch.promote_types(pc.dtype, torch.float32))
        low, size = places.new_tensor([self.coors_range[: self.ndim], self.vsize])
        cells = ((places - low) / size).floor()
        inside = ((cells >= 0) & (cells < cells.new_tensor(self.grid_size))).all(1)
        return inside.nonzero()[:, 0], keys_of(cells[inside].long(), tuple(self.grid_size))


def gather_features_by_pc_voxel_id(
    seg_res_features: Tensor, pc_voxel_id: Tensor, invalid_value: float = 0
) -> Tensor:
    """For each point, its voxel's row of `seg_res_features`, or `invalid_value` if it has none."""
    checks.indices("pc_voxel_id", pc_voxel_id, ("points",))
    checks.within("pc_voxel_id", pc_voxel_id, -1, len(seg_res_features) - 1)
    missing = seg_res_features.new_full((1, *seg_res_features.shape[1:]), invalid_value)
    return torch.cat((seg_res_features, missing))[pc_voxel_id.to(missing.device)]
