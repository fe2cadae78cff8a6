"""Small cases for each GPU kernel. `ops.gpu_check` runs this as a program, and reads a line.

It looks for kernels that are broken on a device, and leaves their last digits to `braze check`.
"""

import importlib
import json
import sys

import torch

from braze.conformance import fused, integer_cache, lora, moe, recurrent, sparse, trials
from braze.conformance.runner import Case, run_case
from braze.ops.selection import choose
from braze.runtime.memory import is_out_of_memory

# Matrix units and fast `exp` round in ways of their own, which are no reason to give up a GPU.
_ROUNDING_MARGIN = 0.01
_PRODUCT = {"depth": 131, "columns": 37}
_HEADS = {"key_heads": 1, "group": 2, "size": 32}

CASES = (
    Case(trials.linear, {"rows": 1, "weights": "int4", "norm": True} | _PRODUCT),
    Case(trials.linear, {"rows": 19, "weights": "int8", "residual": True} | _PRODUCT),
    Case(trials.linear, {"rows": 70, "weight_dtype": torch.bfloat16} | _PRODUCT),
    Case(trials.embedding, {"count": 3, "rows": 5, "width": 131, "format": "int8"}),
    Case(trials.norm, {"rows": 3, "width": 131, "centred": False}),
    Case(trials.rotary, {"tokens": 3, "heads": 2, "size": 32, "pairs": 16}),
    Case(trials.write_kv, {"tokens": 5, "heads": 1, "size": 32, "value_size": 32}),
    Case(trials.paged_attention, {"lengths": ((1, 800), (2, 5))} | _HEADS),
    Case(trials.paged_attention, {"lengths": ((40, 200),)} | _HEADS),
    Case(
        trials.paged_attention, {"lengths": ((2, 40),), "latent": True, "value_size": 16} | _HEADS
    ),
    Case(integer_cache.integer_cache, {"lengths": ((1, 70), (20, 20))} | _HEADS),
    Case(trials.varlen_attention, {"lengths": ((20, 20),), "dtype": torch.float16} | _HEADS),
    Case(trials.sample, {"rows": 2, "vocabulary": 131, "top_k": 5, "top_p": 0.9}),
    Case(moe.route, {"tokens": 3, "experts": 5, "top_k": 2}),
    Case(moe.moe, {"tokens": 3, "experts": 2, "top_k": 1, "format": "int8"}),
    Case(moe.head_linear, {"tokens": 3, "heads": 2, "format": "int8"} | _PRODUCT),
    Case(lora.lora_update, {"rows": 11, "depth": 131, "width": 37, "ranks": (5, 0)}),
    Case(recurrent.causal_conv1d, {"lengths": (5, 1), "channels": 37, "taps": 4}),
    Case(recurrent.gated_delta_rule, {"lengths": (3, 1), "heads": (1, 2), "sizes": (16, 16)}),
    Case(fused.fused, {"program": "softmax", "rows": 3, "width": 45}),
    Case(sparse.neighbour_map, {"voxels": 90, "sites": 20}),
    Case(sparse.sparse_conv, {"voxels": 9, "sites": 20, "depth": 19, "columns": 9, "taps": 2}),
    Case(sparse.indexed_attention, {"lengths": ((3, 9),), "size": 16, "value_size": 16}),
    Case(sparse.group_norm, {"lengths": (5, 3), "width": 12, "groups": 2}),
)


def first_failure(device: torch.device) -> str:
    """What went wrong first, or "". Raises if the device itself cannot be used just now."""
    choose("triton", device)
    torch.ones(1, device=device).item()
    for case in CASES:
        try:
            outcome = run_case(case, "triton", device)
        except Exception as error:  # A kernel that does not compile may raise anything.
            if is_out_of_memory(error) or isinstance(error, MemoryError | OSError):
                raise
            last_line = str(error).strip().rpartition("\n")[2]
            return f"{case.operator} raised {type(error).__name__}: {last_line:.200}"
        if outcome.error > (outcome.allowed and outcome.allowed + _ROUNDING_MARGIN):
            return f"{case.operator} differs from the reference by {outcome.error:.1e}"
    return ""


if __name__ == "__main__":
    name, plugin = sys.argv[1:]
    importlib.import_module(plugin)
    print("\n" + json.dumps({"failure": first_failure(torch.device(name))}))
