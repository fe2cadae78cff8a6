"""The table of Triton kernels, and the backend over it."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
import triton
from torch import Tensor

from braze import settings
from braze.backends.base import (
    Backend,
    PackedWeight,
    QuantizedMatrix,
    WeightFormat,
    calls,
    expert_calls,
    lora_calls,
    recurrent_calls,
)
from braze.backends.base import sparse_calls as sparse
from braze.backends.base.fused import Fused
from braze.backends.reference import weights
from braze.backends.triton.kernels import (
    attention,
    conv,
    experts,
    fused,
    group_norm,
    linear,
    lora,
    matmul,
    norm,
    recurrent,
    routing,
    sampling,
    tables,
)
from braze.backends.triton.steps import BlasStep, DeviceStep
from braze.backends.triton.target import INTERPRETED, WIDEST_ROW, Target, target_for
from braze.errors import DeviceError
from braze.runtime.graph import submit

_LAUNCHERS: dict[type[calls.Call], Callable[[Any, Sequence[Tensor], Target], None]] = {
    calls.Linear: linear.launch,
    calls.Embedding: tables.launch_embedding,
    calls.Norm: norm.launch,
    calls.Rotary: tables.launch_rotary,
    calls.WriteKv: tables.launch_write_kv,
    calls.PagedAttention: attention.launch_paged,
    calls.VarlenAttention: attention.launch_varlen,
    calls.Sample: sampling.launch,
    expert_calls.Route: routing.launch,
    expert_calls.Moe: experts.launch,
    expert_calls.HeadLinear: experts.launch_heads,
    expert_calls.ScaledSum: fused.launch_scaled_sum,
    lora_calls.LoraUpdate: lora.launch,
    recurrent_calls.CausalConv: recurrent.launch_conv,
    recurrent_calls.Scan: recurrent.launch_scan,
    sparse.NeighbourMap: conv.launch_neighbour_map,
    sparse.SparseConv: conv.launch,
    sparse.IndexedAttention: attention.launch_indexed,
    sparse.GroupNorm: group_norm.launch,
    sparse.HeadNorm: norm.launch_head_norm,
    sparse.Activate: fused.launch_activate,
    Fused: fused.launch,
}


class TritonBackend(Backend):
    """Kernels compiled by Triton for a GPU, or run by its interpreter on the CPU."""

    name = "triton"

    def describe(self) -> str:
        if INTERPRETED:
            return f"Triton {triton.__version__}'s interpreter, on the CPU"
        device_type, problem = _driver()
        return f"Triton {triton.__version__} kernels, for {device_type or f'no device: {problem}'}"

    def serves(self, device: torch.device) -> bool:
        if INTERPRETED or device.type == "cpu":  # Asking about the CPU wakes no driver.
            return INTERPRETED and device.type == "cpu"
        device_type, problem = _driver()
        if device_type is None:
            raise DeviceError(f"the triton backend does not run on {device}: {problem}")
        return device.type == device_type

    def declines(self, call: calls.Call) -> str | None:
        if type(call) not in _LAUNCHERS:
            return f"has no kernel for {type(call).__name__}"
        if any(type(weight) is not weights.RowMajorWeight for weight in call.packed_weights()):
            return "cannot read weights that another backend packed"
        if isinstance(call, attention.Attention) and (problem := attention.declines(call)):
            return problem
        if isinstance(call, recurrent_calls.Scan) and call.key.shape[2] > recurrent.LARGEST_KEY:
            return f"scans with keys of at most {recurrent.LARGEST_KEY} values"
        if _row_width(call) > WIDEST_ROW:
            return f"normalises, rotates and routes rows of at most {WIDEST_ROW} values"
        return None

    def run(self, call: calls.Call, outs: Sequence[Tensor]) -> None:
        if not outs or outs[0].numel():
            tensors = [*outs, *call.tensors()]
            target = target_for(tensors[0].device)
            work = partial(_LAUNCHERS[type(call)], call, outs, target)
            is_blas = isinstance(call, calls.Linear) and linear.goes_to_blas(call, outs[0], target)
            step = BlasStep if is_blas else DeviceStep
            submit(step(f"triton {type(call).__name__}", work, tensors))

    def warm_up_rows(self, most: int) -> list[int]:
        """One from each range in which products, attention and experts keep their tiles."""
        counts = {1, matmul.MOST_SHORT_ROWS, settings.current().moe_static_max_tokens, most}
        return [] if INTERPRETED else sorted(each for each in counts if 0 < each <= most)

    def pack_weight(self, weight: Tensor, format: WeightFormat, gated: bool) -> PackedWeight:
        """The reference's row-major layout is the one that a GPU reads best."""
        return weights.pack(weight.contiguous(), format, gated)

    def pack_quantized(
        self, matrix: QuantizedMatrix, gated: bool, dtype: torch.dtype
    ) -> PackedWeight:
        return weights.pack_quantized(matrix, gated, dtype)


@cache
def _driver() -> tuple[str | None, str]:
    """The one type of PyTorch device that this vendor's Triton drives, or else why none."""
    try:
        return str(triton.runtime.driver.active.get_active_torch_device().type), ""
    except Exception as error:  # Starting one finds libraries and compiles C, and fails many ways.
        if str(error).startswith("0 active drivers"):
            return None, "Triton finds no GPU that it can drive"
        return None, f"Triton's driver did not start ({type(error).__name__}: {error})"


def _row_width(call: calls.Call) -> int:
    if isinstance(call, calls.Norm | calls.Rotary | sparse.HeadNorm):
        return call.x.shape[-1]
    return call.logits.shape[1] if isinstance(call, expert_calls.Route) else 0
