"""The public operators. Each checks its arguments, picks a backend and calls it.

All take `out=`, and all can be recorded in a launch graph. When an input needs a gradient, an
operator runs its reference in plain PyTorch.
"""

from braze.backends.base import PackedWeight
from braze.ops.attention import paged_attention, varlen_attention, write_kv
from braze.ops.matmul import RmsNorm, linear, pack_weight
from braze.ops.norms import layer_norm, rms_norm
from braze.ops.sampling import sample
from braze.ops.sparse import group_norm, indexed_attention, neighbour_map, sparse_conv
from braze.ops.tables import embedding, rotary

__all__ = [
    "PackedWeight",
    "RmsNorm",
    "embedding",
    "group_norm",
    "indexed_attention",
    "layer_norm",
    "linear",
    "neighbour_map",
    "pack_weight",
    "paged_attention",
    "rms_norm",
    "rotary",
    "sample",
    "sparse_conv",
    "varlen_attention",
    "write_kv",
]
