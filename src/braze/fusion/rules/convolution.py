"""Convolution and pooling. In the expression, the input that is the image stands for a window.

The options give the windows without their count, which follows from the result's shape.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from braze.backends.base.conv_calls import Axis
from braze.expr import Expr, Input
from braze.fusion.layout import merged_stride
from braze.fusion.rules.elementwise import Rule
from braze.fusion.rules.sketch import Arg, Sketch, Unfusable, require
from braze.ops.conv import convolution_axes, is_within_limit, per_axis

Sizes = int | Sequence[int]

_REFUSED = "PyTorch refuses the arguments"


def _sizes(given: Sizes, count: int, least: int) -> list[int]:
    if (sizes := per_axis(given, count, least)) is None:
        raise Unfusable(_REFUSED)
    return sizes


def _require_channels_first(x: Arg, rank: int) -> None:
    """PyTorch then gives a contiguous result."""
    require(len(x.shape) == rank, "it has no batch dimension")
    require(x.dtype == torch.float32, "it is not in float32")
    strides = x.layout.strides
    is_point = all(size == 1 for size in x.shape[2:]) and set(strides[1:]) == {1}
    require(is_point or strides[-1] == 1 < strides[1], "its channels are last in memory")


def _describe(s: Sketch, x: Arg, channels: int, axes: Sequence[Axis]) -> None:
    s.kind, s.shape = "convolution", (x.shape[0], channels, *(axis.outputs for axis in axes))
    height, width = (1, *x.shape[2:])[-2:]
    rows, columns = (Axis(1, 1), *axes)[-2:]
    require(is_within_limit(height, width, rows, columns), "its image is too large")
    s.options |= {"input": x.number, "rows": rows[1:], "columns": columns[1:]}


def _convolution(
    dims: int,
    s: Sketch,
    input: Arg,
    weight: Arg,
    bias: Arg | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Expr:
    require(isinstance(input, Arg) and isinstance(weight, Arg), _REFUSED)
    for each in (input, weight):
        _require_channels_first(each, dims + 2)
    require(merged_stride(weight.layout, range(1, dims + 2)) in (0, 1), "its weight has gaps")
    axes = convolution_axes(input.shape, weight.shape, stride, padding, dilation, groups)
    if axes is None:
        raise Unfusable(_REFUSED)
    _describe(s, input, channels := weight.shape[0], axes)
    s.options |= {"weight": weight.number, "groups": groups}
    if bias is None:
        return Input(input.number)
    require(isinstance(bias, Arg) and (bias.shape, bias.dtype) == ((channels,), s.dtype), _REFUSED)
    ones = (1,) * dims
    s.layouts[bias.number] = bias.layout._replace(
        shape=bias.shape + ones, strides=bias.layout.strides + ones
    )
    return Input(input.number) + Input(bias.number)


def _quantized(
    s: Sketch, input: Arg, weight: Arg, bias: Arg | None, kernel_size: Sequence[int], *rest: Any
) -> Expr:
    """Its weight is a matrix, which is described as the layer's own would be."""
    shape = weight.shape[0], weight.shape[1] // math.prod(kernel_size), *kernel_size
    strides = tuple(math.prod(shape[n + 1 :]) for n in range(len(shape)))
    own = weight._replace(layout=weight.layout._replace(shape=shape, strides=strides))
    return _convolution(len(kernel_size), s, input, own, bias, *rest)


def _max_pool(
    s: Sketch,
    input: Arg,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Expr:
    require(return_indices is False and type(ceil_mode) is bool)
    _require_channels_first(input, 4)
    taps = _sizes(kernel_size, 2, 1)
    strides = taps if stride in (None, (), []) else _sizes(stride, 2, 1)
    facts = input.shape[2:], taps, strides, _sizes(padding, 2, 0), _sizes(dilation, 2, 1)
    axes = []
    for size, count, step, pad, spacing in zip(*facts, strict=True):
        require(pad <= count // 2, _REFUSED)
        outputs = (size + 2 * pad - (count - 1) * spacing - 1 + ceil_mode * (step - 1)) // step + 1
        # Rounding up never adds a window that starts past the image.
        outputs -= ceil_mode and (outputs - 1) * step >= size + pad
        require(outputs > 0, _REFUSED)
        axes.append(Axis(outputs, count, step, pad, spacing))
    _describe(s, input, input.shape[1], axes)
    return Input(input.number)


def _pad(
    s: Sketch, input: Arg, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> None:
    """Zeros around images. It has no kernel, but a convolution that follows takes it as padding."""
    require(mode == "constant" and value in (None, 0) and isinstance(pad, tuple | list))
    dims = len(input.shape) - 2
    require(dims in (1, 2) and len(pad) in (2, 2 * dims))
    _require_channels_first(input, dims + 2)
    require(merged_stride(input.layout, range(dims + 2)) == 1, "its input has gaps")
    left, right, top, bottom = _sizes([*pad, 0, 0][:4], 4, 0)
    added = (0, 0, *(top + bottom, left + right)[-dims:])
    s.kind, s.shape = "opaque", tuple(map(sum, zip(input.shape, added, strict=True)))
    s.options["corner"] = top, left


RULES: dict[str, Rule] = {
    "conv1d": partial(_convolution, 1),
    "conv2d": partial(_convolution, 2),
    "quantized_conv": _quantized,
    "max_pool2d": _max_pool,
    "pad": _pad,
}


def probe(
    rule: Rule, operands: Sequence[Arg], device: torch.device, args: Any, kwargs: Any
) -> Tensor:
    """The result in miniature. Windows do not fit miniatures, so the rules check every argument."""
    require(device.type == "cpu", "the device has no tuned kernel for it")
    sketch = Sketch(operands, torch.float32, device)
    try:
        rule(sketch, *args, **kwargs)
    except TypeError:
        raise Unfusable(_REFUSED) from None
    assert sketch.shape is not None
    return torch.empty([min(size, 2) for size in sketch.shape], dtype=sketch.dtype, device=device)
