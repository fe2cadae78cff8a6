"""Activations."""

from torch import nn

from braze.ops import checks
from braze.ops.sparse import activate
from braze.sparse.batch import Batch, packed

__all__ = ["SparseActivation", "SparseGELU", "SparseReLU", "SparseSiLU"]


class SparseReLU(nn.ReLU):
    """`nn.ReLU` on the features."""

    def forward(self, input: Batch) -> Batch:  # type: ignore[override]
        return packed("input", input).replace(super().forward(input.feats))


class SparseSiLU(nn.SiLU):
    """`nn.SiLU` on the features."""

    def forward(self, input: Batch) -> Batch:  # type: ignore[override]
        feats = packed("input", input).feats
        if self.inplace:  # A backward pass needs the values from before.
            return input.replace(feats.copy_(activate(feats.clone(), "silu")))
        return input.replace(activate(feats, "silu"))


class SparseGELU(nn.GELU):
    """`nn.GELU` on the features."""

    def forward(self, input: Batch) -> Batch:  # type: ignore[override]
        checks.choice("approximate", self.approximate, ("none", "tanh"))
        name = "gelu_tanh" if self.approximate == "tanh" else "gelu"
        return packed("input", input).replace(activate(input.feats, name))


class SparseActivation(nn.Module):
    """Any module, on the features."""

    def __init__(self, activation: nn.Module) -> None:
        super().__init__()
        self.activation = activation

    def forward(self, input: Batch) -> Batch:
        return packed("input", input).replace(self.activation(input.feats))
