"""The public operators. Each checks its arguments, picks a backend and calls it.

All take `out=`, and all can be traced, or recorded in a launch graph. When an input needs a
gradient, an operator runs its reference in plain PyTorch.
"""

from braze.backends.base import PackedWeight, WeightFormat
from braze.backends.base.formats import register_format, weight_format
from braze.ops.experts import Experts, pack_experts
from braze.ops.matmul import RmsNorm, pack_weight
from braze.ops.registered import (
    embedding,
    group_norm,
    indexed_attention,
    layer_norm,
    linear,
    moe,
    neighbour_map,
    paged_attention,
    rms_norm,
    rotary,
    route,
    sample,
    sparse_conv,
    varlen_attention,
    write_kv,
)
from braze.ops.stored import restore_weight

__all__ = [
    "Experts",
    "PackedWeight",
    "RmsNorm",
    "WeightFormat",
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
    "register_format",
    "restore_weight",
    "rms_norm",
    "rotary",
    "route",
    "sample",
    "sparse_conv",
    "varlen_attention",
    "weight_format",
    "write_kv",
]
