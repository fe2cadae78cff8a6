"""Attention within cubes of the grid."""

import torch
import torch.nn.functional as F

from braze.backends.base.sparse_calls import GRID_SIZE, voxel_keys
from braze.ops.sparse import indexed_attention
from braze.sparse.attention.operands import Windows, rows_of
from braze.sparse.basic import SparseTensor, sparse
from braze.sparse.triples import Sizes, Triple, triple
from braze.sparse.voxels import Voxels


def sparse_windowed_scaled_dot_product_self_attention(
    qkv: SparseTensor, window_size: Sizes, shift_window: Sizes | None = (0, 0, 0)
) -> SparseTensor:
    """Rows [3, H, D] attend to those of their item with the same `(p + shift) // window_size`."""
    q, k, v = rows_of("qkv", sparse("qkv", qkv), (3, "heads", "size")).unbind(1)
    return qkv.replace(indexed_attention(q, k, v, *cube_windows(qkv, window_size, shift_window)))


def cube_windows(x: SparseTensor, window_size: Sizes, shift_window: Sizes | None) -> Windows:
    """The windows of `x`, made once for its voxels."""
    size = triple("window_size", window_size, low=1)
    return x.grid.voxels.derive(_partition, size, triple("shift_window", shift_window or 0))


def _partition(voxels: Voxels, size: Triple, shift: Triple) -> Windows:
    cubes = [voxels.items]
    places = torch.arange(GRID_SIZE, device=voxels.coords.device)
    for axis in range(3):
        # Whole windows of shift only rename the cubes. Without them, their numbers fit a key.
        cube_of = (places + shift[axis] % size[axis]) // size[axis]
        cubes.append(cube_of.index_select(0, voxels.coords[:, 1 + axis]))
    keys, rows = voxel_keys(torch.stack(cubes, 1)).sort(stable=True)
    starts = F.pad(torch.unique_consecutive(keys, return_counts=True)[1].cumsum(0), (1, 0))
    return Windows(rows, rows, starts, starts)
