"""PyTorch's layers on Braze's operators, for plain tensors of features."""

from torch import Tensor, nn

from braze import ops


class Linear(nn.Linear):
    """The weight is read at each call, so it may be trained, loaded or cast at any time."""

    def forward(self, input: Tensor) -> Tensor:
        return ops.linear(input, self.weight, self.bias)


class LayerNorm32(nn.LayerNorm):
    """Over the last dimension, in float32 whatever the input's precision."""

    def forward(self, x: Tensor) -> Tensor:
        return ops.layer_norm(x, self.weight, self.bias, self.eps)
