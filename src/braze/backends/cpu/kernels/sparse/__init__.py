"""Kernels for sparse voxels."""

from braze.backends.base import sparse_calls as calls
from braze.backends.base.calls import Launchers
from braze.backends.cpu.kernels.sparse import attention, conv, group_norm, neighbours, rows

LAUNCHERS: Launchers = {
    calls.NeighbourMap: neighbours.launch,
    calls.SparseConv: conv.launch,
    calls.IndexedAttention: attention.launch,
    calls.GroupNorm: group_norm.launch,
    calls.HeadNorm: rows.launch_head_norm,
    calls.Activate: rows.launch_activate,
}
