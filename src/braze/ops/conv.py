"""Convolution and pooling with an `expr` epilogue. Fusion is the caller, so they are not public."""

import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from braze import expr
from braze.backends.base import conv_calls
from braze.backends.base.conv_calls import Axis
from braze.backends.base.filters import FILTER_FORMAT, PackedFilters
from braze.backends.reference.weights import quantize
from braze.errors import ArgumentError
from braze.ops import checks, dispatch, layout

MOST_PIXELS = 2**30
"""Kernels hold places in a padded image as int32."""

IDENTITY = expr.Let((expr.Input(0),), expr.Local(0))


def convolution(
    x: Tensor,
    weight: Tensor | PackedFilters,
    rows: Axis,
    columns: Axis,
    groups: int = 1,
    epilogue: expr.Let = IDENTITY,
    operands: Sequence[Tensor | float] = (),
    out: Tensor | None = None,
) -> Tensor:
    """`x` [batch, channels, height, width] convolved to [batch, out channels, pixels].

    `weight` is [out channels, channels of a group * taps]. `conv_calls.Windowed` describes the
    epilogue. On a CPU, an image's result does not depend on the batch or the threads.
    """
    _check_windows(x, rows, columns)
    checks.count("groups", groups, 1)
    depth = x.shape[1] // groups * rows.taps * columns.taps
    if not isinstance(weight, PackedFilters):
        checks.floats("weight", weight, ("out channels", depth))
        weight = layout.dense(weight)
    elif weight.in_features != depth:
        raise ArgumentError(f"weight has shape {list(weight.shape)}; its rows must have {depth}")
    if x.shape[1] % groups or weight.shape[0] % groups:
        raise ArgumentError(
            f"{groups} groups do not divide {x.shape[1]} channels in and {weight.shape[0]} out"
        )
    shape = len(x), weight.shape[0], rows.outputs * columns.outputs
    extras = _checked_operands(epilogue, operands, shape)
    call = conv_calls.Convolution(layout.dense(x), rows, columns, epilogue, extras, weight, groups)
    return _run(call, shape, out)


def max_pool(
    x: Tensor,
    rows: Axis,
    columns: Axis,
    epilogue: expr.Let = IDENTITY,
    operands: Sequence[Tensor | float] = (),
    out: Tensor | None = None,
) -> Tensor:
    """The largest value in each window of `x`, as [batch, channels, pixels]."""
    _check_windows(x, rows, columns)
    shape = len(x), x.shape[1], rows.outputs * columns.outputs
    extras = _checked_operands(epilogue, operands, shape)
    return _run(conv_calls.MaxPool(layout.dense(x), rows, columns, epilogue, extras), shape, out)


def pack_filters(weight: Tensor) -> PackedFilters:
    """Round a convolution's weight, as a matrix, to int8."""
    checks.floats("weight", weight, ("out channels", "channels of a group * taps"))
    if not weight.numel():
        raise ArgumentError(f"weight has shape {list(weight.shape)}; it must not be empty")
    return PackedFilters.of(quantize(weight.detach(), FILTER_FORMAT), weight.dtype)


def sliding(
    sizes: Sequence[int],
    taps: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int] | str,
    dilation: Sequence[int],
) -> list[Axis]:
    """The windows that PyTorch's convolutions make of these arguments, one for each dimension."""
    spans = [(count - 1) * spacing for count, spacing in zip(taps, dilation, strict=True)]
    if isinstance(padding, str):
        totals = [span * (padding == "same") for span in spans]
    else:
        totals = [2 * each for each in padding]
    facts = zip(sizes, totals, spans, taps, stride, dilation, strict=True)
    return [
        Axis((size + total - span - 1) // step + 1, count, step, total // 2, spacing)
        for size, total, span, count, step, spacing in facts
    ]


def per_axis(given: Any, count: int, least: int) -> list[int] | None:
    """A size argument of PyTorch's as `count` integers, or None if PyTorch refuses it."""
    sizes = list(given) if isinstance(given, tuple | list) else [given]
    sizes *= count if len(sizes) == 1 else 1
    if len(sizes) != count or any(type(n) is bool or not hasattr(n, "__index__") for n in sizes):
        return None
    return list(map(operator.index, sizes)) if min(sizes) >= least else None


def convolution_axes(
    image: Sequence[int],
    weight: Sequence[int],
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: Any,
) -> list[Axis] | None:
    """`sliding` for an input and a weight of these shapes, or None if PyTorch refuses the call."""
    (channels, depth, *taps), sizes = weight, image[2:]
    if not per_axis([groups], 1, 1) or depth * groups != image[1] or channels % groups:
        return None
    strides, dilations = per_axis(stride, len(taps), 1), per_axis(dilation, len(taps), 1)
    if not isinstance(padding, str):
        padding = per_axis(padding, len(taps), 0)
    elif padding != "valid" and (padding != "same" or strides != [1] * len(taps)):
        return None
    if not (strides and dilations and padding and all(sizes)):
        return None
    axes = sliding(sizes, taps, strides, padding, dilations)
    return axes if all(axis.outputs > 0 for axis in axes) else None


def is_within_limit(height: int, width: int, rows: Axis, columns: Axis) -> bool:
    """Whether an image with its padding, and one stride more, has at most `MOST_PIXELS`."""
    tall, wide = (
        max(size + axis.padding, axis.reach) + axis.stride + axis.dilation
        for size, axis in ((height, rows), (width, columns))
    )
    return tall * wide <= MOST_PIXELS


def _check_windows(x: Tensor, rows: Axis, columns: Axis) -> None:
    checks.floats("x", x, ("batch", "channels", "height", "width"))
    if 0 in x.shape[1:]:
        raise ArgumentError(f"x has shape {list(x.shape)}; only its batch may be empty")
    for name, axis in (("rows", rows), ("columns", columns)):
        for field, value in axis._asdict().items():
            checks.count(f"{name}.{field}", value, 0 if field == "padding" else 1)
    if not is_within_limit(x.shape[2], x.shape[3], rows, columns):
        raise ArgumentError(f"an image may have at most {MOST_PIXELS} pixels with its padding")


def _checked_operands(
    epilogue: expr.Let, operands: Sequence[Tensor | float], shape: tuple[int, int, int]
) -> tuple[Tensor | float, ...]:
    if any(isinstance(x, expr.Input) and x.index > len(operands) for x in epilogue.steps):
        raise ArgumentError(f"the epilogue reads more than its {len(operands)} operands")
    for each in operands:
        if isinstance(each, Tensor) and each.shape not in (shape, shape[:2]):
            raise ArgumentError(
                f"an operand has shape {list(each.shape)}; it must be {list(shape)} "
                f"or {list(shape[:2])}"
            )
    return tuple(layout.dense(each) if isinstance(each, Tensor) else each for each in operands)


def _run(call: conv_calls.Windowed, shape: tuple[int, int, int], out: Tensor | None) -> Tensor:
    dtype = call.x.dtype if out is None else out.dtype  # An epilogue may compare, or cast.
    return dispatch.run(call, [dispatch.Output("out", out, shape, dtype, shape)])[0]
