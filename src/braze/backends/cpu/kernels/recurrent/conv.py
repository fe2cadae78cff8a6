"""The short causal convolution."""

from collections.abc import Sequence

import torch
from torch import Tensor

from braze.backends.base.recurrent_calls import CausalConv
from braze.backends.cpu.kernels.recurrent.sequences import locate
from braze.backends.cpu.language import Array, Kernel, constant, fma, minimum
from braze.backends.cpu.launch import kernel
from braze.backends.cpu.lowering import OPERATORS

_BLOCK = 256  # Threads share out the channels by runs of this many.
_ROWS_AHEAD = 2


def launch(call: CausalConv, outs: Sequence[Tensor]) -> None:
    causal_conv(
        *(call.x, call.weight, call.bias, call.input_gate, call.output_gate),
        *(call.states, call.sequences, outs[0]),
        taps=len(call.weight),
        activation=call.activation,
    )


@kernel
def causal_conv(
    k: Kernel,
    x: Array,
    weight: Array,
    bias: Array | None,
    input_gate: Array | None,
    output_gate: Array | None,
    states: Array,
    sequences: tuple[Array, Array, Array],
    out: Array,
    *,
    taps: int,
    activation: str | None,
) -> None:
    """A task takes a block of channels through one sequence, and keeps its latest inputs aside."""
    count, channels, past = sequences[1].size(0), x.size(1), range(taps - 1)
    history = k.scratch(torch.float32, taps - 1, _BLOCK)
    with k.parallel((channels + _BLOCK - 1) // _BLOCK * count) as task:
        place = locate(k, sequences, task % count, x.size(0), states.size(0))
        start = task // count * _BLOCK
        width = minimum(channels - start, _BLOCK)
        with k.when(place.first < place.stop):
            for i in k.vectors(width):
                for age in past:
                    history[age, i] = constant(0, torch.float32)
                    with k.when(place.source >= 0):
                        history[age, i] = states[place.source, age, i + start]
            with k.loop(place.first, place.stop) as row:
                for i in k.vectors(width):
                    own = i + start
                    # Rows lie too far apart for the processor to foresee.
                    for array in filter(None, (x, input_gate, output_gate, out)):
                        array.prefetch(row + _ROWS_AHEAD, own.start)
                    newest = x[row, own]
                    if input_gate is not None:
                        newest *= input_gate[row, own]
                    window = [*(history[age, i] for age in past), newest]
                    total = window[0] * weight[0, own]
                    for tap in range(1, taps):
                        total = fma(window[tap], weight[tap, own], total)
                        history[tap - 1, i] = window[tap]
                    if bias is not None:
                        total += bias[own]
                    if activation is not None:
                        total = OPERATORS[activation](total)
                    out[row, own] = total if output_gate is None else total * output_gate[row, own]
            for i in k.vectors(width):
                for age in past:
                    states[place.target, age, i + start] = history[age, i]
