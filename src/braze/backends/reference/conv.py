"""Convolution and pooling."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from braze import expr
from braze.backends.base import conv_calls
from braze.backends.base.calls import References
from braze.backends.reference.fused import EXPR_OPERATORS, loaded


def _padded(call: conv_calls.Windowed, value: float) -> Tensor:
    """Exactly what the windows cover."""
    rows, columns, (height, width) = call.rows, call.columns, call.x.shape[2:]
    right, below = columns.reach - columns.padding - width, rows.reach - rows.padding - height
    sides = columns.padding, max(right, 0), rows.padding, max(below, 0)
    return F.pad(loaded(call.x), sides, value=value)[:, :, : rows.reach, : columns.reach]


def _finished(call: conv_calls.Windowed, values: Tensor) -> Tensor:
    def as_input(operand: Tensor | float) -> Tensor:
        if isinstance(operand, Tensor):
            return loaded(operand if operand.ndim == 3 else operand[:, :, None])
        return torch.tensor(operand, dtype=torch.float32 if type(operand) is float else torch.int64)

    inputs = [values.flatten(2), *map(as_input, call.operands)]
    return expr.evaluate(call.epilogue, inputs, EXPR_OPERATORS)


def convolution(call: conv_calls.Convolution) -> Tensor:
    """Quantised weights are widened; the input is never quantised."""
    x, (_, taps, stride, _, dilation) = _padded(call, 0), zip(call.rows, call.columns, strict=True)
    matrix = call.weight if isinstance(call.weight, Tensor) else call.weight.unpack()
    weight = matrix.to(x.dtype).reshape(len(matrix), x.shape[1] // call.groups, *taps)
    return _finished(call, F.conv2d(x, weight, None, stride, 0, dilation, call.groups))


def max_pool(call: conv_calls.MaxPool) -> Tensor:
    _, taps, stride, _, dilation = zip(call.rows, call.columns, strict=True)
    return _finished(call, F.max_pool2d(_padded(call, -math.inf), taps, stride, 0, dilation))


OPERATORS: References = {conv_calls.Convolution: convolution, conv_calls.MaxPool: max_pool}
