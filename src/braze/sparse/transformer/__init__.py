"""Transformer blocks over sparse voxels."""

from braze.sparse.transformer.blocks import (
    SparseFeedForwardNet,
    SparseTransformerBlock,
    SparseTransformerCrossBlock,
)
from braze.sparse.transformer.modulated import (
    ModulatedSparseTransformerBlock,
    ModulatedSparseTransformerCrossBlock,
)

__all__ = [
    "ModulatedSparseTransformerBlock",
    "ModulatedSparseTransformerCrossBlock",
    "SparseFeedForwardNet",
    "SparseTransformerBlock",
    "SparseTransformerCrossBlock",
]
