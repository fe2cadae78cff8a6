"""Operators for sparse voxels. `braze.sparse` builds its layers from these."""

from braze.ops.sparse.attention import indexed_attention
from braze.ops.sparse.conv import neighbour_map, sparse_conv
from braze.ops.sparse.rows import activate, group_norm, head_norm

__all__ = [
    "activate",
    "group_norm",
    "head_norm",
    "indexed_attention",
    "neighbour_map",
    "sparse_conv",
]
