"""Windows over a single channel: depthwise convolution, and max pooling."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from braze.backends.base import conv_calls
from braze.backends.cpu.kernels.conv.epilogue import Block, bind_epilogue
from braze.backends.cpu.kernels.conv.windows import Windows
from braze.backends.cpu.language import (
    Array,
    Kernel,
    Lanes,
    Value,
    Var,
    constant,
    fma,
    minimum,
    where,
)
from braze.backends.cpu.launch import kernel

# This many channels share the work of finding which lanes of a tap are padding.
_CHANNELS = 8
_SPAN = 256


def launch(call: conv_calls.Windowed, outs: Sequence[Tensor]) -> None:
    weight = call.weight if isinstance(call, conv_calls.Convolution) else None
    finish = bind_epilogue(call, outs[0], _CHANNELS)
    depthwise(call.x, weight, outs[0].shape[1], call.rows, call.columns, finish)


@kernel
def depthwise(
    k: Kernel,
    x: Array,
    weight: Array | None,
    outputs: Value,
    rows: Any,
    columns: Any,
    finish: Callable[..., None],
) -> None:
    """Each window's products with `weight` [out channels, taps], summed; with none, its maximum."""
    neutral = -math.inf if weight is None else 0.0
    windows = Windows(k, x, rows, columns, neutral)
    results = k.scratch(torch.float32, _CHANNELS, _SPAN)
    blocks, spans = (outputs - 1) // _CHANNELS + 1, (windows.pixels - 1) // _SPAN + 1

    with k.stealing(x.size(0) * blocks * spans, k.threads > 0) as index:
        image, first = index // (blocks * spans), index // spans % blocks * _CHANNELS
        pixel = index % spans * _SPAN
        count, length = (
            minimum(outputs - first, _CHANNELS),
            minimum(windows.pixels - pixel, _SPAN),
        )
        channels = [first + minimum(count - 1, n) for n in range(_CHANNELS)]
        planes = [x.at(image, channel // (outputs // x.size(1))) for channel in channels]

        with k.loop(0, length, k.lanes) as start, windows.runs(pixel + start) as run:
            totals = [Var(constant(neutral, torch.float32, k.lanes)) for _ in channels]
            with k.loop(rows.taps) as tap_row, k.loop(columns.taps) as tap_column:
                tap = tap_row * columns.taps + tap_column
                for read in windows.readers(run, tap_row, tap_column):
                    for total, channel, plane in zip(totals, channels, planes, strict=True):
                        new, old = read(plane), total.value
                        if weight is None:
                            total.value = where((new > old) | new.is_nan(), new, old)
                        else:
                            total.value = fma(new, weight[channel, tap], old)
            i = Lanes(start, k.lanes)
            for number, total in enumerate(totals):
                results[number, i] = where(
                    run.lanes | run.is_first, total.value, results[number, i]
                )

        band = first, first + count
        finish(*Block(image, *band, *band, pixel, length, results.address, results.size(1)))
