"""Norms. All compute in float32 at least; the 32 variants exist for TRELLIS's sake."""

import torch
from torch import Tensor, nn

from braze import ops
from braze.errors import ArgumentError
from braze.ops import checks
from braze.ops.sparse import group_norm
from braze.sparse.batch import Batch, packed

__all__ = ["SparseGroupNorm", "SparseGroupNorm32", "SparseLayerNorm", "SparseLayerNorm32"]


class SparseGroupNorm(nn.GroupNorm):
    """Normalises each group of channels over all the voxels of an item."""

    def forward(self, input: Batch) -> Batch:  # type: ignore[override]
        checks.floats("feats", packed("input", input).feats, ("voxels", self.num_channels))
        starts = input.row_starts
        return input.replace(
            group_norm(input.feats, starts, self.num_groups, self.weight, self.bias, self.eps)
        )


class SparseLayerNorm(nn.LayerNorm):
    """Normalises each row, if `normalized_shape` fits its last dimensions.

    Otherwise, as in TRELLIS, it applies to each item's [channels, voxels] matrix.
    """

    def forward(self, input: Batch) -> Batch:  # type: ignore[override]
        feats = packed("input", input).feats
        if self._fits(feats.shape[1:]):
            return input.replace(self._normalize(feats))
        items = [feats[rows].movedim(0, -1) for rows in input.layout if rows.stop > rows.start]
        for item in items:
            if not self._fits(item.shape):
                raise ArgumentError(
                    f"normalized_shape is {list(self.normalized_shape)}, which matches neither a "
                    f"row, {list(feats.shape[1:])}, nor an item, {list(item.shape)}"
                )
        parts = [self._normalize(item).movedim(-1, 0) for item in items]
        return input.replace(torch.cat([feats[:0], *parts]))

    def _fits(self, shape: torch.Size) -> bool:
        return shape[-len(self.normalized_shape) :] == self.normalized_shape

    def _normalize(self, x: Tensor) -> Tensor:
        affine = (None if each is None else each.flatten() for each in (self.weight, self.bias))
        weight, bias = affine
        rows = x.flatten(-len(self.normalized_shape))
        return ops.layer_norm(rows, weight, bias, self.eps).view(x.shape)


class SparseGroupNorm32(SparseGroupNorm):
    """`SparseGroupNorm`, computed in float32 and cast back."""

    def forward(self, x: Batch) -> Batch:  # type: ignore[override]
        return super().forward(x)


class SparseLayerNorm32(SparseLayerNorm):
    """`SparseLayerNorm`, computed in float32 and cast back."""

    def forward(self, x: Batch) -> Batch:  # type: ignore[override]
        return super().forward(x)
