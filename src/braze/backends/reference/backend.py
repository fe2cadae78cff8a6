"""The table of reference operators, and the backend over it."""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from braze.backends.base import (
    Backend,
    PackedWeight,
    QuantizedMatrix,
    WeightFormat,
    calls,
    collective_calls,
    lora_calls,
)
from braze.backends.reference import (
    attention,
    collective,
    conv,
    fused,
    layers,
    lora,
    moe,
    recurrent,
    sampling,
    sparse,
    weights,
)
from braze.runtime.graph import submit_on_host

_OPERATORS: calls.References = {
    calls.Linear: layers.linear,
    calls.Embedding: layers.embedding,
    calls.Norm: layers.norm,
    calls.Rotary: layers.rotary,
    calls.WriteKv: attention.write_kv,
    calls.PagedAttention: attention.paged_attention,
    calls.VarlenAttention: attention.varlen_attention,
    calls.Sample: sampling.sample,
    collective_calls.AllReduce: collective.all_reduce,
    lora_calls.LoraUpdate: lora.lora_update,
    **conv.OPERATORS,
    **fused.OPERATORS,
    **moe.OPERATORS,
    **recurrent.OPERATORS,
    **sparse.OPERATORS,
}


def compute(call: calls.Call) -> tuple[Tensor, ...]:
    """The results of `call`: differentiable, and not yet rounded to the outputs' dtypes."""
    kind = next(call.tensors()).device.type
    autocasts = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    # Tuned kernels compute in float32 whatever autocast says, and these must agree with them.
    with torch.autocast(kind, enabled=False) if autocasts else nullcontext():
        results = _OPERATORS[type(call)](call)
    return results if isinstance(results, tuple) else (results,)


class ReferenceBackend(Backend):
    """Runs every call, on any device, as a host step."""

    name = "reference"

    def describe(self) -> str:
        """One line for `braze info`."""
        return "plain PyTorch, on any device"

    def serves(self, device: torch.device) -> bool:
        """Any device will do."""
        return True

    def declines(self, call: calls.Call) -> str | None:
        """Nothing is declined."""
        return None

    def run(self, call: calls.Call, outs: Sequence[Tensor]) -> None:
        """Compute the results, and copy them to `outs`."""

        def work() -> None:
            for out, result in zip(outs, compute(call), strict=True):
                out.copy_(result)

        submit_on_host(f"reference {type(call).__name__}", work)

    def pack_weight(self, weight: Tensor, format: WeightFormat, gated: bool) -> PackedWeight:
        """Quantise row by row, with no reordering."""
        return weights.pack(weight, format, gated)

    def pack_quantized(
        self, matrix: QuantizedMatrix, gated: bool, dtype: torch.dtype
    ) -> PackedWeight:
        """Copy the codes and scales."""
        return weights.pack_quantized(matrix, gated, dtype)
