"""PyTorch's layers on Braze's operators, for plain tensors of features."""

import torch.nn.functional as F
from torch import Tensor, nn

import braze.nn
from braze import ops
from braze.nn.convert import register_layer
from braze.nn.weight import WeightView
from braze.ops.sparse import activate


class Linear(nn.Linear):
    """The weight is read at each call, so it may be trained, loaded or cast at any time."""

    def forward(self, input: Tensor) -> Tensor:
        if isinstance(self.weight, WeightView):  # Quantised, and `F.linear` knows its codes.
            return F.linear(input, self.weight, self.bias)
        return ops.linear(input, self.weight, self.bias)


class QuantizedLinear(braze.nn.Linear, Linear):
    """What `braze.quantize` makes of a `Linear`."""


register_layer(Linear, QuantizedLinear)


class SiLU(nn.SiLU):
    """Unlike PyTorch's, its result does not depend on the number of threads."""

    def forward(self, input: Tensor) -> Tensor:
        return activate(input, "silu")


class LayerNorm32(nn.LayerNorm):
    """Over the last dimension, in float32 whatever the input's precision."""

    def forward(self, x: Tensor) -> Tensor:
        return ops.layer_norm(x, self.weight, self.bias, self.eps)
