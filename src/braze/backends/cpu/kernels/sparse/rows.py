"""Kernels that treat each voxel's row alone."""

from collections.abc import Sequence

from torch import Tensor

from braze import expr
from braze.backends.base import sparse_calls as calls
from braze.backends.cpu.language import Array, Kernel, maximum
from braze.backends.cpu.launch import kernel
from braze.backends.cpu.lowering import lower


def launch_head_norm(call: calls.HeadNorm, outs: Sequence[Tensor]) -> None:
    head_norm(call.x, call.gain, outs[0], size=call.x.shape[2])


def launch_activate(call: calls.Activate, outs: Sequence[Tensor]) -> None:
    activate(call.x, outs[0], program=expr.Apply(call.activation, (expr.Input(0),)))


@kernel
def head_norm(k: Kernel, x: Array, gain: Array, out: Array, *, size: int) -> None:
    """Bring each head to a length of sqrt(size), and multiply it by its gain."""
    with k.parallel(x.size(0)) as row, k.loop(x.size(1)) as head:
        source = x.at(row, head)
        length = k.sum(size, lambda i: source[i] * source[i]).sqrt()
        scale = size**0.5 / maximum(length, calls.SMALLEST_NORM)
        for i in k.vectors(size):
            out[row, head, i] = source[i] * scale * gain[head, i]


@kernel
def activate(k: Kernel, x: Array, out: Array, *, program: expr.Expr) -> None:
    """`out = program(x)`."""
    with k.parallel(x.size(0)) as row:
        for i in k.vectors(x.size(1), 2 * k.lanes):
            out[row, i] = lower(program, [x[row, i]])
