"""Compile the kernels for a GPU that is not here, and print a line of JSON for each.

    python -m tests.triton.compile_for sm_90 [--wide] [--only KERNEL ...]

The launches are those that an `LLM` makes as it warms up, which are all that it ever makes, and
those of the operators that a Llama does not use. So tiles and alignment are those of real work.
"""

import argparse
import json
import re
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton

import braze
from braze.conformance import Case, fused, moe, quantized, recurrent, sparse, trials
from braze.conformance.data import Data
from tests.llm.checkpoints import write_checkpoint
from tests.triton.absent_gpu import GPUS, launching_for

F16, BF16 = torch.float16, torch.bfloat16
# A head's size, the dtype of the file, and the formats of the weights and of the KV cache.
MODELS = [(128, BF16, "int8", "float16"), (64, BF16, "int8", "int8")]
MORE_MODELS = [
    (64, BF16, "int4", "float16"),
    (128, F16, "none", "int8"),
    (256, BF16, "none", "float16"),
    (256, BF16, "int8", "int8"),
]
TILE = "ROWS", "COLUMNS", "STEP", "KEYS", "DIMS", "VALUE_DIMS", "num_warps", "num_stages"


def load_model(size, dtype, quantization, kv_cache_dtype, *, is_wide):
    heads = {"num_attention_heads": 512 // size, "num_key_value_heads": 1, "head_dim": size}
    widths = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 1}
    widths["vocab_size"] = 22_000 if is_wide else 4096  # Enough columns get a wider tile.
    with tempfile.TemporaryDirectory() as name:
        folder = write_checkpoint(
            Path(name), dtype=dtype, tie_word_embeddings=True, **heads, **widths
        )
        braze.LLM(folder, quantization=quantization, kv_cache_dtype=kv_cache_dtype).close()


def operator_cases(*, is_wide):
    def case(make, **parameters):
        return Case(make, parameters)

    matrix = {"depth": 1024, "columns": 1024}
    yield case(quantized.linear, format="Q4_K", rows=(1,), **matrix)
    yield case(trials.norm, rows=9, width=4096, centred=True, residual=True, dtype=BF16)
    yield case(sparse.indexed_attention, lengths=((70, 70),), size=64, value_size=64, dtype=F16)
    yield case(moe.route, tokens=9, experts=64, top_k=4, groups=8, top_groups=2, bias=True)
    experts = {"experts": 4, "top_k": 2, "format": "int8", "hidden": 1024, "inner": 128}
    yield case(moe.moe, tokens=9, **experts)
    yield case(moe.head_linear, tokens=9, heads=2, depth=128, columns=512, format="int8")
    yield case(recurrent.causal_conv1d, lengths=(9,), channels=1024, taps=4, activation="silu")
    yield case(recurrent.gated_delta_rule, lengths=(9,), heads=(2, 4), sizes=(128, 128))
    yield case(sparse.neighbour_map, voxels=99, sites=99)
    yield case(sparse.sparse_conv, voxels=99, sites=99, depth=128, columns=128, taps=27)
    yield case(sparse.group_norm, lengths=(99,), width=128, groups=32, dtype=F16)
    yield case(sparse.head_norm, rows=9, size=64)
    yield case(fused.fused, program="std", rows=2, width=8192)
    yield case(fused.fused, program="functions", rows=2, width=64)
    if not is_wide:
        return
    yield case(trials.linear, rows=300, bias=True, dtype=F16, weight_dtype=F16, **matrix)
    for format, rows in (("Q4_K", 300), ("Q6_K", 300), ("MXFP4", 8), ("gptq", 8), ("fp8", 300)):
        yield case(quantized.linear, format=format, rows=(rows,), **matrix)
    yield case(quantized.embedding, format="IQ4_XS", rows=64, depth=1024)
    latents = {"key_heads": 1, "group": 16, "size": 576, "value_size": 512, "latent": True}
    yield case(trials.paged_attention, lengths=((1, 900),), page_size=32, **latents)
    heads = {"key_heads": 2, "group": 4}
    yield case(trials.paged_attention, lengths=((1, 90),), size=512, **heads)
    yield case(trials.paged_attention, lengths=((70, 90),), size=64, sinks=True, window=9, **heads)
    yield case(trials.varlen_attention, lengths=((99, 99),), size=128, dtype=BF16, **heads)
    yield case(trials.varlen_attention, lengths=((99, 99),), size=64, **heads)
    yield case(moe.moe, tokens=300, **experts)
    yield case(recurrent.mamba2_scan, lengths=(9,), heads=(1, 4), sizes=(128, 64))
    yield case(fused.fused, program="softmax", rows=2, width=8192, dtype=BF16)


def form_of(launch, *, is_wide):
    """Of launches that agree in this, one is compiled. They differ in a width or an epilogue."""
    facts, name = launch.specialization, launch.kernel.name
    operands = [facts.get(each) for each in ("weights", "key", "table", "allowed")]
    if is_wide:
        return name, *operands, *map(facts.get, ("sinks", *TILE))
    if name == "linear":
        return name, facts["ROWS"], facts["ROWS"] == "('constexpr', 1)" and facts["weights"]
    return (name, facts["ROWS"], facts["key"]) if name == "attend" else name


def chains_dots(ttir):
    """Whether a loop adds a product to another, which is itself added to something."""
    constants = set(re.findall(r"(%\w+) = arith\.constant", ttir))
    loops = "".join(body for _, body in re.findall(r"(?m)^( +).*scf\.for .*\n((?:\1 .*\n)*)", ttir))
    totals = dict(re.findall(r"(%\w+) = tt\.dot [^,]+, [^,]+, (%[\w#]+)", loops))
    return any(each in totals and totals[each] not in constants for each in totals.values())


def describe(launch, gpu):
    compiled = launch.kernel.jitted.warmup(*launch.arguments, grid=(1,), **launch.constants)
    assembly = compiled.asm["ptx" if gpu.target.backend == "cuda" else "amdgcn"]
    instructions = re.findall(r"mma\.sync|wgmma\.mma|tcgen05\.mma|v_mfma", assembly)
    record = {
        "kernel": launch.kernel.name,
        **{name: launch.constants[name] for name in TILE if name in launch.constants},
        "num_stages": compiled.metadata.num_stages,
        "shared_memory": compiled.metadata.shared,
        "matrix_instructions": sorted(set(instructions)),
        "chains_dots": chains_dots(compiled.asm["ttir"]),
    }
    if launch.constants.get("PAGE") and launch.kernel.name == "attend":
        record["cache"] = str(launch.arguments[1].data.dtype)
    return record


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("gpu", choices=GPUS)
    parser.add_argument("--wide", action="store_true", help="more models, formats and tiles")
    parser.add_argument("--only", nargs="+", metavar="KERNEL")
    options = parser.parse_args()
    gpu, seen = GPUS[options.gpu], set()
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: gpu.target,
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )

    def compile_once(launch):
        form = form_of(launch, is_wide=options.wide)
        if form not in seen and launch.kernel.name in (options.only or [launch.kernel.name]):
            seen.add(form)
            print(json.dumps(describe(launch, gpu)), flush=True)

    with torch.no_grad(), launching_for(options.gpu, compile_once):
        for model in MODELS + MORE_MODELS * options.wide:
            load_model(*model, is_wide=options.wide)
        for case in operator_cases(is_wide=options.wide):
            case.make(Data(case.seed, torch.device("cpu"), case.layout), **case.parameters).run()


if __name__ == "__main__":
    main()
