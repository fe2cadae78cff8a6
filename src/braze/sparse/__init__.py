"""Sparse voxels on any PyTorch device: a drop-in for `trellis.modules.sparse`."""

from typing import TYPE_CHECKING

from braze.sparse import switches, transformer
from braze.sparse.attention import (
    SerializeMode,
    SerializeModes,
    SparseMultiHeadAttention,
    sparse_scaled_dot_product_attention,
    sparse_serialized_scaled_dot_product_self_attention,
    sparse_windowed_scaled_dot_product_self_attention,
)
from braze.sparse.basic import (
    SparseTensor,
    sparse_batch_broadcast,
    sparse_batch_op,
    sparse_cat,
    sparse_unbind,
)
from braze.sparse.conv import SparseConv3d, SparseInverseConv3d
from braze.sparse.importer import install
from braze.sparse.linear import SparseLinear
from braze.sparse.nonlinearity import SparseActivation, SparseGELU, SparseReLU, SparseSiLU
from braze.sparse.norm import SparseGroupNorm, SparseGroupNorm32, SparseLayerNorm, SparseLayerNorm32
from braze.sparse.spatial import SparseDownsample, SparseSubdivide, SparseUpsample
from braze.sparse.switches import set_attn, set_backend, set_debug

__all__ = [
    "ATTN",
    "BACKEND",
    "DEBUG",
    "SerializeMode",
    "SerializeModes",
    "SparseActivation",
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
    "SparseSiLU",
    "SparseSubdivide",
    "SparseTensor",
    "SparseUpsample",
    "install",
    "set_attn",
    "set_backend",
    "set_debug",
    "sparse_batch_broadcast",
    "sparse_batch_op",
    "sparse_cat",
    "sparse_scaled_dot_product_attention",
    "sparse_serialized_scaled_dot_product_self_attention",
    "sparse_unbind",
    "sparse_windowed_scaled_dot_product_self_attention",
    "transformer",
]

# TRELLIS reads its variables on import, so that is where its users expect to hear of a typo.
switches.check_variables()

if TYPE_CHECKING:
    ATTN: str
    BACKEND: str
    DEBUG: bool
else:  # Hidden from type checkers, which would otherwise accept any name.

    def __getattr__(name: str) -> object:
        if name in switches.READERS:
            return switches.READERS[name]()
        raise AttributeError(f"module 'braze.sparse' has no attribute {name!r}")
