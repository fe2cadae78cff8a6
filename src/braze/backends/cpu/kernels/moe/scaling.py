"""The scaled sum."""

from collections.abc import Sequence

from torch import Tensor

from braze.backends.base import expert_calls
from braze.backends.cpu.language import Array, Kernel, Value
from braze.backends.cpu.launch import kernel


def launch(call: expert_calls.ScaledSum, outs: Sequence[Tensor]) -> None:
    scaled_sum(call.x, call.scale, call.residual, outs[0])


@kernel
def scaled_sum(k: Kernel, x: Array, scale: Value, residual: Array | None, out: Array) -> None:
    """`out = x * scale + residual`."""
    with k.parallel(x.size(0)) as row:
        for i in k.vectors(x.size(1)):
            out[row, i] = x[row, i] * scale + (0.0 if residual is None else residual[row, i])
