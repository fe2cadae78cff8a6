"""The table of CPU kernels, and the backend over it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from braze.backends.base import (
    Backend,
    PackedWeight,
    QuantizedMatrix,
    WeightFormat,
    calls,
    collective_calls,
    conv_calls,
    lora_calls,
)
from braze.backends.base.filters import PackedFilters
from braze.backends.base.weights import Facts
from braze.backends.cpu.kernels import (
    all_reduce,
    conv,
    fused,
    lora,
    moe,
    norm,
    recurrent,
    sampling,
    sparse,
    tables,
)
from braze.backends.cpu.kernels.attention import paged, varlen
from braze.backends.cpu.kernels.matmul import linear, weights
from braze.backends.cpu.relocation import RelocatableSegment, relocatable
from braze.backends.cpu.target import current_target
from braze.runtime.graph import Step
from braze.runtime.processor import compute_units

_LAUNCHERS: calls.Launchers = {
    calls.Linear: linear.launch,
    calls.Embedding: tables.launch_embedding,
    calls.Norm: norm.launch,
    calls.Rotary: tables.launch_rotary,
    calls.WriteKv: paged.launch_write,
    calls.PagedAttention: paged.launch,
    calls.VarlenAttention: varlen.launch,
    calls.Sample: sampling.launch,
    collective_calls.AllReduce: all_reduce.launch,
    lora_calls.LoraUpdate: lora.launch,
    **conv.LAUNCHERS,
    **fused.LAUNCHERS,
    **moe.LAUNCHERS,
    **recurrent.LAUNCHERS,
    **sparse.LAUNCHERS,
}


class CpuBackend(Backend):
    """Kernels compiled by LLVM for this processor."""

    name = "cpu"

    def describe(self) -> str:
        return f"LLVM kernels for {current_target().name}, on {compute_units()} threads"

    def serves(self, device: torch.device) -> bool:
        return device.type == "cpu"

    def declines(self, call: calls.Call) -> str | None:
        own = PackedFilters if type(call) is conv_calls.Convolution else weights.PanelWeight
        for weight in call.packed_weights():
            if type(weight) is not own:
                return "cannot read weights that another backend packed"
        return None

    def run(self, call: calls.Call, outs: Sequence[Tensor]) -> None:
        if not outs or outs[0].numel():
            _LAUNCHERS[type(call)](call, outs)

    def relocatable(
        self, steps: Sequence[Step], tensors: Sequence[Tensor]
    ) -> Callable[[Sequence[int]], None] | None:
        launches = relocatable(steps, tensors)
        if launches is None or any(each.launch.storages for each in launches):
            return None
        return RelocatableSegment(launches).run

    def fast_key_codes(self) -> tuple[torch.dtype, ...]:
        return paged.fast_key_codes(current_target())

    def pack_weight(self, weight: Tensor, format: WeightFormat, gated: bool) -> PackedWeight:
        return weights.pack_weight(weight, format, gated)

    def pack_quantized(
        self, matrix: QuantizedMatrix, gated: bool, dtype: torch.dtype
    ) -> PackedWeight:
        return weights.pack_quantized(matrix, gated, dtype)

    def restore_weight(
        self, facts: Facts, layout: Any, tensors: Mapping[str, Tensor]
    ) -> PackedWeight:
        return weights.restore(facts, layout, tensors)
