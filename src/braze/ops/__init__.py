"""The public operators. Each checks its arguments, picks a backend and calls it.

All take `out=`, and all can be recorded in a launch graph. When an input needs a gradient, an
operator runs its reference in plain PyTorch.
"""

from braze.backends.base import PackedWeight
from braze.ops.attention import paged_attention, varlen_attention, write_kv
from braze.ops.experts import Experts, moe, pack_experts, route
from braze.ops.matmul import RmsNorm, linear, pack_weight
from braze.ops.norms import layer_norm, rms_norm
from braze.ops.sampling import sample
from braze.ops.sparse import group_norm, indexed_attention, neighbour_map, sparse_conv
from braze.ops.tables import embedding, rotary

__all__ = [
    "Experts",
    "PackedWeight",
    "RmsNorm",
    "embedding",
    "group_norm",
    "indexed_attention",
    "layer_norm",
    "linear",
    "moe",
    "neighbour_map",
    "pack_experts",
    "pack_weight",
    "paged_attention",
    "rms_norm",
    "rotary",
    "route",
    "sample",
    "sparse_conv",
    "varlen_attention",
    "write_kv",
]
