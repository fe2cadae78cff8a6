"""Compile the kernels for a GPU that is not here, and print a line of JSON for each.

    python tests/triton/compile_for.py sm_90

The real launchers run, at the sizes of real models, so tiles and alignment are those of a launch.
"""

import json
import re
import sys
from functools import partial
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from braze import settings
from braze.backends.triton import backend
from braze.backends.triton.target import Target
from braze.conformance import (
    Case,
    fused,
    integer_cache,
    lora,
    moe,
    quantized,
    recurrent,
    sparse,
    trials,
)
from braze.conformance.data import Data

F16, BF16 = torch.float16, torch.bfloat16
# Triton's target, compute units, and shared memory a block: an A100, an H100 and an MI300X.
GPUS = {
    "sm_80": (GPUTarget("cuda", 80, 32), 108, 163 << 10),
    "sm_90": (GPUTarget("cuda", 90, 32), 132, 227 << 10),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 304, 64 << 10),
}


def model_cases():
    def case(make, **parameters):
        return Case(make, parameters)

    layer = {"depth": 1024, "columns": 1024, "gated": True, "activation": "silu"}
    halves = {"dtype": F16, "weight_dtype": F16}
    yield case(trials.linear, rows=1, weights="int4", norm=True, **layer)
    yield case(trials.linear, rows=8, weights="int4", norm=True, **layer)
    yield case(trials.linear, rows=300, weights="int8", residual=True, **layer)
    yield case(trials.linear, rows=300, bias=True, **layer | halves)
    yield case(trials.embedding, count=9, rows=64, width=1024, format="int8")
    for format, rows in (("Q4_K", 1), ("Q6_K", 300), ("MXFP4", 8), ("gptq", 8), ("fp8", 300)):
        yield case(quantized.linear, format=format, rows=(rows,), depth=1024, columns=1024)
    yield case(quantized.embedding, format="IQ4_XS", rows=64, depth=1024)
    yield case(trials.norm, rows=9, width=4096, centred=True, residual=True, dtype=BF16)
    yield case(trials.rotary, tokens=9, heads=8, size=128, pairs=64)
    yield case(trials.write_kv, tokens=9, heads=2, size=128, value_size=128, page_size=32)
    yield case(trials.sample, rows=2, vocabulary=4096)
    yield case(trials.sample, rows=2, vocabulary=4096, masked=True)
    heads = {"key_heads": 2, "group": 4, "size": 128}
    yield case(trials.paged_attention, lengths=((1, 900),), page_size=32, sinks=True, **heads)
    yield case(integer_cache.integer_cache, lengths=((1, 900),), **heads)
    latents = {"key_heads": 1, "group": 16, "size": 576, "value_size": 512, "latent": True}
    yield case(trials.paged_attention, lengths=((1, 900),), page_size=32, **latents)
    yield case(trials.varlen_attention, lengths=((99, 99),), window=9, dtype=BF16, **heads)
    yield case(sparse.indexed_attention, lengths=((70, 70),), size=64, value_size=64, dtype=F16)
    yield case(lora.lora_update, rows=9, depth=1024, width=1024, ranks=(0, 16), fused=True)
    yield case(moe.route, tokens=9, experts=64, top_k=4, groups=8, top_groups=2, bias=True)
    yield case(moe.moe, tokens=9, experts=4, top_k=2, format="int8", hidden=1024, inner=128)
    yield case(moe.head_linear, tokens=9, heads=2, depth=128, columns=512, format="int8")
    yield case(recurrent.causal_conv1d, lengths=(9,), channels=1024, taps=4, activation="silu")
    yield case(recurrent.gated_delta_rule, lengths=(9,), heads=(2, 4), sizes=(128, 128))
    yield case(recurrent.mamba2_scan, lengths=(9,), heads=(1, 4), sizes=(128, 64))
    yield case(sparse.neighbour_map, voxels=99, sites=99)
    yield case(sparse.sparse_conv, voxels=99, sites=99, depth=128, columns=128, taps=27)
    yield case(sparse.group_norm, lengths=(99,), width=128, groups=32, dtype=F16)
    yield case(sparse.head_norm, rows=9, size=64)
    yield case(fused.fused, program="softmax", rows=2, width=8192, dtype=BF16)
    yield case(fused.fused, program="std", rows=2, width=8192)
    yield case(fused.fused, program="functions", rows=2, width=64)


def main(name):
    gpu, compute_units, shared_memory = GPUS[name]
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: gpu,
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )
    seen = set()

    def compile_only(function, grid, *arguments, **constants):
        compiled = function.warmup(*arguments, grid=grid, **constants)
        if compiled.hash not in seen:
            seen.add(compiled.hash)
            assembly = compiled.asm["ptx" if gpu.backend == "cuda" else "amdgcn"]
            record = {
                "kernel": function.__name__,
                "case": str(case),
                "rows": constants.get("ROWS"),
                "binary_bytes": len(compiled.kernel),
                "shared_memory": compiled.metadata.shared,
                "shared_memory_limit": shared_memory,
                "matrix_instructions": len(re.findall(r"mma\.sync|wgmma\.mma|v_mfma", assembly)),
            }
            print(json.dumps(record), flush=True)

    triton.JITFunction.__getitem__ = lambda function, grid: partial(compile_only, function, grid)
    backend.TritonBackend.serves = lambda self, device: True
    backend.target_for = lambda device: Target(
        gpu.backend, compute_units, gpu.warp_size, shared_memory, False, settings.current()
    )
    with torch.no_grad(), settings.override(backend="triton"):
        for case in model_cases():
            case.make(Data(case.seed, torch.device("cpu"), case.layout), **case.parameters).run()


if __name__ == "__main__":
    main(*sys.argv[1:])
