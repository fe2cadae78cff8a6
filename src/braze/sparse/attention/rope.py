"""Rotary embedding of a voxel's position."""

import torch
from torch import Tensor

from braze import ops
from braze.sparse.voxels import Voxels

ROPE_FREQ = (1.0, 10000.0)


def rotate(x: Tensor, voxels: Voxels, rope_freq: tuple[float, float] = ROPE_FREQ) -> Tensor:
    """Turn adjacent pairs of each head of `x` [voxels, H, D]: F = D // 6 pairs for each axis.

    Pair j of an axis turns by `position * rope_freq[0] / rope_freq[1] ** (j / F)`.
    """
    frequencies = x.shape[2] // 6
    if not frequencies:
        return x
    return ops.rotary(x, *voxels.derive(_tables, frequencies, *rope_freq), interleaved=True)


def _tables(
    voxels: Voxels, frequencies: int, fastest: float, base: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Each voxel has a row of cosines and of sines to itself."""
    places, pairs = (
        torch.arange(count, dtype=torch.float64, device="cpu")
        for count in (max(voxels.extent), frequencies)
    )
    angles = places[:, None] * (fastest * base ** (-pairs / frequencies))
    device = voxels.coords.device
    cos, sin = (
        table.float().to(device)[voxels.coords[:, 1:]].flatten(1)
        for table in (angles.cos(), angles.sin())
    )
    return torch.arange(len(voxels), device=device), cos, sin
