"""Rotary embedding of a voxel's position."""

import torch
from torch import Tensor

from braze import ops
from braze.backends.base.sparse_calls import GRID_SIZE
from braze.sparse.voxels import Voxels


def rotate(x: Tensor, voxels: Voxels) -> Tensor:
    """Turn adjacent pairs of each head of `x` [voxels, H, D]: D // 6 pairs for each axis."""
    frequencies = x.shape[2] // 6
    if not frequencies:
        return x
    return ops.rotary(x, *voxels.derive(_tables, frequencies), interleaved=True)


def _tables(voxels: Voxels, frequencies: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each voxel has a row of cosines and of sines to itself."""
    places = torch.arange(GRID_SIZE, dtype=torch.float64, device="cpu")
    angles = places[:, None] * 10000.0 ** (-places[:frequencies] / frequencies)
    device = voxels.coords.device
    cos, sin = (
        table.float().to(device)[voxels.coords[:, 1:]].flatten(1)
        for table in (angles.cos(), angles.sin())
    )
    return torch.arange(len(voxels), device=device), cos, sin
