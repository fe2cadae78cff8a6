"""The linear layer."""

from torch import nn

from braze import ops
from braze.sparse.basic import SparseTensor, sparse

__all__ = ["SparseLinear"]


class SparseLinear(nn.Linear):
    """`nn.Linear` on each voxel's features."""

    def forward(self, input: SparseTensor) -> SparseTensor:  # type: ignore[override]
        feats = sparse("input", input).feats
        return input.replace(ops.linear(feats, self.weight, self.bias))
