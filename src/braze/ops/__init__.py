"""The public operators. Each checks its arguments, picks a backend and calls it.

All take `out=`, and all can be traced, or recorded in a launch graph. When an input needs a
gradient, an operator runs its reference in plain PyTorch.
"""

from braze.backends.base import PackedWeight, QuantizedMatrix, WeightFormat
from braze.backends.base.formats import register_format, weight_format
from braze.ops.experts import ClampedSwiglu, Experts, pack_experts
from braze.ops.foreign import (
    GGUF_FORMATS,
    matrix_from_codes,
    matrix_from_fp8,
    matrix_from_gguf,
    matrix_from_mxfp4,
)
from braze.ops.matmul import RmsNorm, pack_weight
from braze.ops.registered import (
    causal_conv1d,
    embedding,
    gated_delta_rule,
    group_norm,
    indexed_attention,
    layer_norm,
    linear,
    mamba2_scan,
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
    "GGUF_FORMATS",
    "ClampedSwiglu",
    "Experts",
    "PackedWeight",
    "QuantizedMatrix",
    "RmsNorm",
    "WeightFormat",
    "causal_conv1d",
    "embedding",
    "gated_delta_rule",
    "group_norm",
    "indexed_attention",
    "layer_norm",
    "linear",
    "mamba2_scan",
    "matrix_from_codes",
    "matrix_from_fp8",
    "matrix_from_gguf",
    "matrix_from_mxfp4",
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
