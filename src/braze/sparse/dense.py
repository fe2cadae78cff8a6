"""PyTorch's layers on Braze's operators, for plain tensors of features."""

from torch import Tensor, nn

from braze import ops
from braze.ops.sparse import activate


class Linear(nn.Linear):
    """The weight is read at each call, so it may be trained, loaded or cast at any time."""

    def forward(self, input: Tensor) -> Tensor:
        return ops.linear(input, self.weight, self.bias)


class SiLU(nn.SiLU):
    """Unlike PyTorch's, its result does not depend on the number of threads."""

    def forward(self, input: Tensor) -> Tensor:
        return activate(input, "silu")


class LayerNorm32(nn.LayerNorm):
    """Over the last dimension, in float32 whatever the input's precision."""

    def forward(self, x: Tensor) -> Tensor:
        return ops.layer_norm(x, self.weight, self.bias, self.eps)
