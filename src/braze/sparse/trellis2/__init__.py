"""A drop-in for `trellis2.modules.sparse`. Layers that TRELLIS.2 left unchanged are TRELLIS's."""

from braze.sparse.linear import SparseLinear
from braze.sparse.nonlinearity import SparseActivation, SparseGELU, SparseReLU, SparseSiLU
from braze.sparse.norm import SparseGroupNorm, SparseGroupNorm32, SparseLayerNorm, SparseLayerNorm32
from braze.sparse.trellis2 import config, conv, transformer
from braze.sparse.trellis2.attention import (
    SparseMultiHeadAttention,
    SparseRotaryPositionEmbedder,
    sparse_scaled_dot_product_attention,
    sparse_windowed_scaled_dot_product_cross_attention,
    sparse_windowed_scaled_dot_product_self_attention,
)
from braze.sparse.trellis2.basic import (
    SparseTensor,
    VarLenTensor,
    sparse_cat,
    sparse_unbind,
    varlen_cat,
    varlen_unbind,
)
from braze.sparse.trellis2.conv import SparseConv3d, SparseInverseConv3d
from braze.sparse.trellis2.spatial import (
    SparseChannel2Spatial,
    SparseDownsample,
    SparseSpatial2Channel,
    SparseUpsample,
)

__all__ = [
    "SparseActivation",
    "SparseChannel2Spatial",
    "SparseConv3d",
    "SparseDownsample",
    "SparseGELU",
    "SparseGroupNorm",
    "SparseGroupNorm32",
    "SparseInverseConv3d",
    "SparseLayerNorm",
    "SparseLayerNorm32",
    "SparseLinear",
    "SparseMultiHeadAttention",
    "SparseReLU",
    "SparseRotaryPositionEmbedder",
    "SparseSiLU",
    "SparseSpatial2Channel",
    "SparseTensor",
    "SparseUpsample",
    "VarLenTensor",
    "config",
    "conv",
    "sparse_cat",
    "sparse_scaled_dot_product_attention",
    "sparse_unbind",
    "sparse_windowed_scaled_dot_product_cross_attention",
    "sparse_windowed_scaled_dot_product_self_attention",
    "transformer",
    "varlen_cat",
    "varlen_unbind",
]
