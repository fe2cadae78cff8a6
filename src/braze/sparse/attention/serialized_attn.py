"""Attention within runs of voxels along a space-filling curve."""

from enum import Enum

import torch
import torch.nn.functional as F
from torch import Tensor

from braze.errors import ArgumentError
from braze.ops import checks
from braze.ops.sparse import indexed_attention
from braze.runtime.arithmetic import cdiv
from braze.sparse.attention import curves
from braze.sparse.attention.operands import Windows, rows_of
from braze.sparse.basic import SparseTensor, sparse
from braze.sparse.triples import Sizes, Triple, integer, triple
from braze.sparse.voxels import Voxels


class SerializeMode(Enum):
    """The curve. A transposed one swaps x and y."""

    Z_ORDER = 0
    Z_ORDER_TRANSPOSED = 1
    HILBERT = 2
    HILBERT_TRANSPOSED = 3


SerializeModes = list(SerializeMode)


def sparse_serialized_scaled_dot_product_self_attention(
    qkv: SparseTensor,
    window_size: int,
    serialize_mode: SerializeMode | None = SerializeMode.Z_ORDER,
    shift_sequence: int | None = 0,
    shift_window: Sizes | None = (0, 0, 0),
) -> SparseTensor:
    """Rows [3, H, D] attend to a run of `window_size` rows of their item, in the curve's order.

    An item is cut into equal runs, which are widened to the window's size with their neighbours.
    """
    q, k, v = rows_of("qkv", sparse("qkv", qkv), (3, "heads", "size")).unbind(1)
    windows = curve_windows(qkv, window_size, serialize_mode, shift_sequence, shift_window)
    return qkv.replace(indexed_attention(q, k, v, *windows))


def curve_windows(
    x: SparseTensor,
    window_size: int,
    serialize_mode: SerializeMode | None,
    shift_sequence: int | None,
    shift_window: Sizes | None,
) -> Windows:
    """The windows of `x`, made once for its voxels."""
    mode = SerializeMode.Z_ORDER if serialize_mode is None else serialize_mode
    checks.choice("serialize_mode", mode, SerializeModes)
    size = integer("window_size", window_size, low=1)
    shifts = (
        integer("shift_sequence", shift_sequence or 0),
        triple("shift_window", shift_window or 0),
    )
    return x.grid.voxels.derive(_serialize, size, mode, *shifts)


def _curve_order(voxels: Voxels, mode: SerializeMode, shift: Triple) -> Tensor:
    if max(voxels.extent) > curves.SIDE:
        raise ArgumentError(
            f"serialized attention needs x, y and z below {curves.SIDE}, but the voxels' extent "
            f"is {voxels.extent}"
        )
    x, y, z = ((voxels.coords[:, 1 + axis] + shift[axis]) & curves.SIDE - 1 for axis in range(3))
    if mode in (SerializeMode.Z_ORDER_TRANSPOSED, SerializeMode.HILBERT_TRANSPOSED):
        x, y = y, x
    is_hilbert = mode in (SerializeMode.HILBERT, SerializeMode.HILBERT_TRANSPOSED)
    code = curves.hilbert(x, y, z) if is_hilbert else curves.z_order(x, y, z)
    return ((voxels.items << 3 * curves.AXIS_BITS) + code).argsort(stable=True)


def _serialize(
    voxels: Voxels, size: int, mode: SerializeMode, shift_sequence: int, shift_window: Triple
) -> Windows:
    nothing = torch.zeros(0, dtype=torch.int64, device="cpu")
    parts: list[tuple[Tensor, ...]] = [(nothing,) * 4]
    for rows in voxels.layout:
        if count := rows.stop - rows.start:
            queries, keys, *counts = _cut(count, size, shift_sequence)
            parts.append((queries % count + rows.start, keys % count + rows.start, *counts))
    device = voxels.coords.device
    queries, keys, *counts = (torch.cat(each).to(device) for each in zip(*parts, strict=True))
    order = _curve_order(voxels, mode, shift_window)
    return Windows(order[queries], order[keys], *(F.pad(each.cumsum(0), (1, 0)) for each in counts))


def _cut(count: int, size: int, shift: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """One item's positions of queries and of keys, unwrapped, and how many each window has.

    This is on the host: the cuts are defined in float64, which some devices lack.
    """
    positions = torch.arange(count, device="cpu")
    if count <= size:
        whole = positions.new_tensor([count])
        return positions, positions, whole, whole
    windows = cdiv(count, size)
    numbers, run = positions[:windows].double(), count / windows
    first_queries = (numbers * run + shift).floor().long()
    first_keys = ((numbers + 0.5) * run + shift - size / 2).floor().long()
    keys = (first_keys[:, None] + positions[:size]).flatten()
    query_counts = first_queries.diff(append=positions.new_tensor([count + shift]))
    return positions + shift, keys, query_counts, torch.full_like(query_counts, size)
