"""RMSNorm and LayerNorm."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from braze.backends.base import calls
from braze.backends.cpu.language import Array, Int, Kernel, Lanes, Value
from braze.backends.cpu.language.storage import rounded
from braze.backends.cpu.launch import kernel


def launch(call: calls.Norm, outs: Sequence[Tensor]) -> None:
    total_out = None if call.residual is None else outs[1]
    arguments = call.x, call.residual, call.gain, call.bias, call.eps, outs[0], total_out
    norm(*arguments, width=call.x.shape[1], centred=call.centred)


def inverse_rms(k: Kernel, width: Int, read: Callable[[Lanes], Value], eps: Value) -> Value:
    """What to multiply a row by to bring its root mean square to 1."""
    mean_square = k.sum(width, lambda i: read(i) * read(i)) / width
    return 1.0 / (mean_square + eps).sqrt()


@kernel
def norm(
    k: Kernel,
    x: Array,
    residual: Array | None,
    gain: Array | None,
    bias: Array | None,
    eps: Value,
    out: Array,
    total_out: Array | None,
    *,
    width: int,
    centred: bool,
) -> None:
    """Normalise each row of `x + residual`. The row is kept aside, so outputs may be inputs."""
    total = k.scratch(torch.float32, width)
    with k.parallel(x.size(0)) as row:
        for i in k.vectors(width):
            if residual is None or total_out is None:
                total[i] = x[row, i]
            else:
                total[i] = total_out[row, i] = rounded(x[row, i] + residual[row, i], x.dtype)
        mean = k.sum(width, total.__getitem__) / float(width) if centred else 0.0
        scale = inverse_rms(k, width, lambda i: total[i] - mean, eps)
        for i in k.vectors(width):
            result = (total[i] - mean) * scale
            if gain is not None:
                result *= gain[i]
            out[row, i] = result if bias is None else result + bias[i]
