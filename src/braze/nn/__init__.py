"""Modules over the operators."""

from braze.nn.linear import Linear, quantize
from braze.nn.weight import PackedTensor

__all__ = ["Linear", "PackedTensor", "quantize"]
