"""A Braze plugin that overrides RMSNorm. PyTorch stands in for a vendor's kernel library."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from braze.ops.plugins import Plugin, calls


def rms_norm(call: calls.Norm, outs: Sequence[torch.Tensor]) -> None:
    gain = None if call.gain is None else call.gain.float()
    outs[0].copy_(F.rms_norm(call.x.float(), call.x.shape[1:], gain, call.eps))


def accepts(call: calls.Norm) -> bool:
    """A kernel must honour every argument, so other norms go to the usual backend."""
    return not call.centred and call.residual is None and call.bias is None


plugin = Plugin(
    description="RMSNorm by PyTorch, as an example",
    device_type="cpu",
    kernels={calls.Norm: rms_norm},
    accepts=accepts,
)
