"""Low-rank adapters."""

import torch.nn.functional as F
from torch import Tensor

from braze.backends.base.lora_calls import LoraUpdate
from braze.backends.reference.layers import widen


def lora_update(call: LoraUpdate) -> Tensor:
    """One adapter at a time."""
    x = widen(call.x)
    if call.norm_gain is not None:
        x = F.rms_norm(x, x.shape[1:], call.norm_gain.to(x.dtype), call.norm_eps)
    update = x.new_full((len(x), call.b.shape[1]), -0.0)
    for adapter in set(call.ids.tolist()):
        first, rank = call.spans[adapter].tolist()
        if rank:
            rows, span = call.ids == adapter, slice(first, first + rank)
            update[rows] = x[rows] @ call.a[span].T.to(x.dtype) @ call.b[span].to(x.dtype)
    return update if call.bias is None else update + call.bias
