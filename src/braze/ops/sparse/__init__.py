"""Operators for sparse voxels. `braze.sparse` builds its layers from these."""

from braze.ops.sparse.attention import indexed_attention
from braze.ops.sparse.conv import PackedConvWeight, neighbour_map, pack_conv_weight, sparse_conv
from braze.ops.sparse.rows import activate, group_norm, head_norm

__all__ = [
    "PackedConvWeight",
    "activate",
    "group_norm",
    "head_norm",
    "indexed_attention",
    "neighbour_map",
    "pack_conv_weight",
    "sparse_conv",
]
