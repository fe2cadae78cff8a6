"""The cases for convolution and pooling."""

from collections.abc import Sequence

from torch import Tensor

from braze import expr
from braze.backends.base.conv_calls import Axis
from braze.conformance.data import Data
from braze.conformance.runner import Case, Trial, variants_of
from braze.ops import conv

Pair = tuple[int, int]


def _epilogue(
    data: Data, batch: int, channels: int, axes: Sequence[Axis]
) -> tuple[expr.Let, list[Tensor | float]]:
    """One with an operand of each kind, and a part that is the same over a channel."""
    value, variance, eps, residual = map(expr.Input, range(4))
    scaled = value / expr.Apply("sqrt", (variance + eps,))
    code = expr.Assembler()
    result = code.inline(
        expr.Apply("relu", (scaled + residual,)), lambda n: code.step(expr.Input(n))
    )
    pixels = axes[0].outputs * axes[1].outputs
    variances, residuals = data.uniform(batch, channels), data.normal(batch, channels, pixels)
    return expr.Let(code.steps, result), [variances, 0.5, residuals]


def convolution(
    data: Data,
    batch: int = 2,
    channels: Pair = (5, 7),
    groups: int = 1,
    size: Pair = (9, 11),
    taps: Pair = (3, 3),
    stride: Pair = (1, 1),
    padding: Pair = (1, 1),
    dilation: Pair = (1, 1),
    int8: bool = False,
) -> Trial:
    """`channels` are those of a group, in and out."""
    depth, outputs = channels[0] * taps[0] * taps[1], channels[1] * groups
    x = data.normal(batch, channels[0] * groups, *size)
    weight = data.normal(outputs, depth, scale=depth**-0.5)
    rows, columns = conv.sliding(size, taps, stride, padding, dilation)
    epilogue = _epilogue(data, batch, outputs, (rows, columns))
    matrix = conv.pack_filters(weight) if int8 else weight
    return Trial(lambda: conv.convolution(x, matrix, rows, columns, groups, *epilogue), 0.02 * int8)


def max_pool(
    data: Data,
    batch: int = 2,
    channels: int = 11,
    size: Pair = (9, 11),
    taps: Pair = (3, 3),
    stride: Pair = (2, 2),
    padding: Pair = (1, 1),
    dilation: Pair = (1, 1),
) -> Trial:
    x, (rows, columns) = (
        data.normal(batch, channels, *size),
        conv.sliding(size, taps, stride, padding, dilation),
    )
    return Trial(lambda: conv.max_pool(x, rows, columns))


_WINDOWS: tuple[dict[str, object], ...] = (
    {},
    {"size": (19, 37), "stride": (1, 1)},
    {"batch": 0},
    {"size": (1, 1), "taps": (1, 1), "padding": (0, 0)},
    {"size": (20, 67), "stride": (2, 2), "taps": (7, 4), "padding": (3, 2)},
    {"size": (15, 40), "stride": (5, 3), "dilation": (2, 3), "padding": (0, 1)},
)

_DENSE: tuple[dict[str, object], ...] = (
    *_WINDOWS,
    {"channels": (70, 31), "groups": 2},
    {"channels": (3, 1100), "size": (2, 3)},
    {"channels": (2, 5), "size": (1, 700), "taps": (1, 600), "padding": (0, 9)},
)

CASES: tuple[Case, ...] = (
    *variants_of(convolution, *_DENSE),
    *variants_of(convolution, *_DENSE, int8=True),
    *variants_of(convolution, *_WINDOWS, {"channels": (1, 3)}, channels=(1, 1), groups=11),
    *variants_of(max_pool, *_WINDOWS),
)
