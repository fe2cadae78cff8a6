"""The linear layer."""

import braze.nn
from braze.nn.convert import register_layer
from braze.sparse import dense
from braze.sparse.batch import Batch, packed

__all__ = ["SparseLinear"]


class SparseLinear(dense.Linear):
    """`nn.Linear` on each voxel's features."""

    def forward(self, input: Batch) -> Batch:  # type: ignore[override]
        return packed("input", input).replace(super().forward(input.feats))


class QuantizedSparseLinear(braze.nn.Linear, SparseLinear):
    """What `braze.quantize` makes of a `SparseLinear`."""


register_layer(SparseLinear, QuantizedSparseLinear)
