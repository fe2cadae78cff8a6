"""Attention among the voxels of each item: all of them, or those in a window."""

from braze.sparse.attention.full_attn import sparse_scaled_dot_product_attention
from braze.sparse.attention.modules import SparseMultiHeadAttention, SparseMultiHeadRMSNorm
from braze.sparse.attention.serialized_attn import (
    SerializeMode,
    SerializeModes,
    sparse_serialized_scaled_dot_product_self_attention,
)
from braze.sparse.attention.windowed_attn import sparse_windowed_scaled_dot_product_self_attention

__all__ = [
    "SerializeMode",
    "SerializeModes",
    "SparseMultiHeadAttention",
    "SparseMultiHeadRMSNorm",
    "sparse_scaled_dot_product_attention",
    "sparse_serialized_scaled_dot_product_self_attention",
    "sparse_windowed_scaled_dot_product_self_attention",
]
