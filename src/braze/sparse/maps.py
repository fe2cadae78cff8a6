"""Which voxel each tap of a convolution reads. All of these are for `Voxels.derive`."""

from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from braze.backends.base.sparse_calls import GRID_SIZE, voxel_keys
from braze.errors import ArgumentError
from braze.ops.sparse import neighbour_map
from braze.sparse.triples import Triple
from braze.sparse.voxels import Voxels, coords_of


def _offsets(voxels: Voxels, size: Triple, dilation: Triple, padding: Triple) -> Tensor:
    """[taps, 3], with z varying fastest, as in the weights."""
    axes = (range(-p, s * d - p, d) for s, d, p in zip(size, dilation, padding, strict=True))
    return voxels.coords.new_tensor(list(product(*axes)))


def submanifold_map(voxels: Voxels, size: Triple, dilation: Triple) -> Tensor:
    """[taps, voxels], for a kernel centred on each voxel."""
    padding = tuple(s // 2 * d for s, d in zip(size, dilation, strict=True))
    return neighbour_map(voxels.coords, voxels.coords, _offsets(voxels, size, dilation, padding))


def regular_extent(extent: Triple, *sizes: Triple) -> Triple:
    """The extent after a regular convolution of this size, stride, dilation and padding."""
    return tuple(
        max((length + 2 * padding - dilation * (size - 1) - 1) // stride + 1, 0)
        for length, size, stride, dilation, padding in zip(extent, *sizes, strict=True)
    )


def regular_map(
    voxels: Voxels, extent: Triple, size: Triple, stride: Triple, dilation: Triple, padding: Triple
) -> tuple[Voxels, Tensor]:
    """The sorted sites where some tap finds a voxel, and [taps, sites]."""
    offsets = _offsets(voxels, size, dilation, padding)
    steps = voxels.coords.new_tensor((1, *stride))
    limits = voxels.coords.new_tensor(regular_extent(extent, size, stride, dilation, padding))
    keys = []
    for offset in F.pad(offsets, (1, 0)):
        corners = voxels.coords - offset
        sites = corners // steps
        reached = ((corners >= 0) & (sites * steps == corners)).all(1)
        sites = sites[reached & (sites[:, 1:] < limits).all(1)]
        if (sites[:, 1:] >= GRID_SIZE).any():
            raise ArgumentError(f"padding {padding} puts sites out of the range 0..{GRID_SIZE - 1}")
        keys.append(voxel_keys(sites))
    outputs = Voxels(coords_of(torch.unique(torch.cat(keys))), voxels.batch_size)
    return outputs, neighbour_map(voxels.coords, outputs.coords * steps, offsets)


def inverse_map(voxels: Voxels, *sizes: Triple) -> Tensor:
    """[taps, voxels]: the links of `regular_map`, turned round."""
    links = voxels.derive(regular_map, *sizes)[1]
    taps, sites = (links >= 0).nonzero().unbind(1)
    turned = links.new_full((len(links), len(voxels)), -1)
    turned[taps, links[taps, sites]] = sites.int()
    return turned
