"""The linear layer."""

from torch import nn

from braze import ops
from braze.sparse.basic import SparseTensor

__all__ = ["SparseLinear"]


class SparseLinear(nn.Linear):
    """`nn.Linear` on each voxel's features."""

    def forward(self, input: SparseTensor) -> SparseTensor:  # type: ignore[override]
        return input.replace(ops.linear(input.feats, self.weight, self.bias))
