"""Attention within cubes of the grid."""

import torch
import torch.nn.functional as F
from torch import Tensor

from braze.backends.base.sparse_calls import voxel_keys
from braze.errors import ArgumentError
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


def sparse_windowed_scaled_dot_product_cross_attention(
    q: SparseTensor,
    kv: SparseTensor,
    q_window_size: Sizes,
    kv_window_size: Sizes,
    q_shift_window: Sizes | None = (0, 0, 0),
    kv_shift_window: Sizes | None = (0, 0, 0),
) -> SparseTensor:
    """Rows [H, D] of `q` attend to the rows [2, H, D] of `kv` in a window of their item.

    As in TRELLIS.2, each item's occupied windows are paired in sorted order, not by position.
    """
    queries = rows_of("q", sparse("q", q), ("heads", "size"))
    k, v = rows_of("kv", sparse("kv", kv), (2, *queries.shape[1:])).unbind(1)
    asking = cube_windows(q, q_window_size, q_shift_window)
    answering = cube_windows(kv, kv_window_size, kv_shift_window)
    counts = _windows_per_item(q, asking), _windows_per_item(kv, answering)
    if not torch.equal(*counts):
        raise ArgumentError(
            f"the windows do not match: the items of q occupy {counts[0].tolist()} of them, and "
            f"those of kv {counts[1].tolist()}"
        )
    windows = asking._replace(key_rows=answering.key_rows, key_starts=answering.key_starts)
    return q.replace(indexed_attention(queries, k, v, *windows))


def cube_windows(x: SparseTensor, window_size: Sizes, shift_window: Sizes | None) -> Windows:
    """The windows of `x`, made once for its voxels."""
    size = triple("window_size", window_size, low=1)
    return x.grid.voxels.derive(_partition, size, triple("shift_window", shift_window or 0))


def _windows_per_item(x: SparseTensor, windows: Windows) -> Tensor:
    return torch.searchsorted(windows.query_starts, x.row_starts).diff()


def _partition(voxels: Voxels, size: Triple, shift: Triple) -> Windows:
    cubes = [voxels.items]
    for axis in range(3):
        # Whole windows of shift only rename the cubes. Without them, their numbers fit a key.
        places = torch.arange(voxels.extent[axis], device=voxels.coords.device)
        cube_of = (places + shift[axis] % size[axis]) // size[axis]
        cubes.append(cube_of.index_select(0, voxels.coords[:, 1 + axis]))
    keys, rows = voxel_keys(torch.stack(cubes, 1)).sort(stable=True)
    starts = F.pad(torch.unique_consecutive(keys, return_counts=True)[1].cumsum(0), (1, 0))
    return Windows(rows, rows, starts, starts)
