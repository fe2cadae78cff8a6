"""Braze on a GPU: operators against PyTorch eager, and a language model against transformers."""

import argparse
import functools
import math
import time
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F

import braze
from benchmarks.harness import describe_machine, interleave, medians, positive, progress, table
from braze import ops, runtime

Call = Callable[[], object]
Normal = Callable[..., torch.Tensor]
SAMPLE_SECONDS = 0.1
HEADS, HEAD_SIZE, PAGE_SIZE = 16, 128, 32
# How far a result may lie from eager's, as a share of its norm.
TOLERANCES = {"int8": 0.03, "int4": 0.15}


def linears(normal: Normal, size: int) -> Iterator[tuple[str, Call, Call]]:
    weight = normal(size, size) / math.sqrt(size)
    for format in ("none", "int8", "int4"):
        packed = ops.pack_weight(weight, format)
        for rows in (1, 16, size // 2):
            x = normal(rows, size)
            yield (
                f"linear, {rows} x {size} x {size}, {format}",
                functools.partial(ops.linear, x, packed),
                functools.partial(F.linear, x, weight),
            )


def row_operators(normal: Normal, size: int) -> Iterator[tuple[str, Call, Call]]:
    x, gain = normal(size, size), normal(size)
    yield (
        f"RMSNorm, {size} x {size}",
        lambda: ops.rms_norm(x, gain, 1e-5),
        lambda: F.rms_norm(x, (size,), gain, 1e-5),
    )

    def gelu() -> torch.Tensor:
        return 0.5 * x * (1 + torch.tanh(0.79788456 * (x + 0.044715 * x * x * x)))

    yield f"fused hand-written GELU, {size} x {size}", braze.fuse(gelu), gelu


def attention(normal: Normal, size: int) -> Iterator[tuple[str, Call, Call]]:
    query, key, value = normal(3, size, HEADS, HEAD_SIZE)
    # PyTorch gets the layout that it likes best.
    q, k, v = (each.transpose(0, 1).contiguous()[None] for each in (query, key, value))

    def indices(*values: int) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=query.device)

    starts = indices(0, size)
    yield (
        f"causal attention, {size} tokens",
        lambda: ops.varlen_attention(query, key, value, starts, starts, causal=True),
        lambda: F.scaled_dot_product_attention(q, k, v, is_causal=True)[0].transpose(0, 1),
    )
    pages = -(-size // PAGE_SIZE)
    caches = normal(pages, HEADS, HEAD_SIZE, PAGE_SIZE), normal(pages, HEADS, PAGE_SIZE, HEAD_SIZE)
    ops.write_kv(key, value, *caches, indices(*range(size)))
    batch = indices(*range(pages))[None], indices(0, 1), indices(size)
    yield (
        f"paged attention, 1 token over {size}",
        lambda: ops.paged_attention(query[:1], *caches, *batch),
        lambda: F.scaled_dot_product_attention(q[:, :, :1], k, v)[0].transpose(0, 1),
    )


def seconds(call: Call, device: torch.device, repeats: int, _round_number: int = 0) -> float:
    """Of one call. A device runs behind its host, so the clock waits for it."""
    runtime.synchronize(device)
    began = time.perf_counter()
    for _ in range(repeats):
        call()
    runtime.synchronize(device)
    return (time.perf_counter() - began) / repeats


def race(calls: dict[str, Call], device: torch.device, rounds: int) -> dict[str, float]:
    runs = {}
    for name, call in calls.items():
        call()  # Compiles.
        repeats = math.ceil(SAMPLE_SECONDS / seconds(call, device, 1))
        runs[name] = functools.partial(seconds, call, device, repeats)
    return medians(interleave(runs, rounds))


def operator_table(device: torch.device, dtype: torch.dtype, size: int, rounds: int) -> str:
    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=dtype, device=device)

    rows = []
    for family in (linears, row_operators, attention):
        for name, ours, eager in family(normal, size):
            progress(name)
            actual, expected = ours().float(), eager().float()
            error = float((actual - expected).norm() / expected.norm())
            if not error <= TOLERANCES.get(name.split()[-1], 0.005):
                raise SystemExit(f"{name} differs from PyTorch's result by {error:.3f} of its norm")
            times = race({"braze": ours, "eager": eager}, device, rounds)
            ratio = times["eager"] / times["braze"]
            rows.append([name, *(f"{each * 1e6:,.0f}" for each in times.values()), f"{ratio:.2f}"])
    header = ["Operator", "Braze, µs", "PyTorch, µs", "Speed-up"]
    return table(f"Operators against PyTorch eager, in {dtype}", header, rows)


def model_table(
    model: str, device: torch.device, dtype: torch.dtype, size: int, rounds: int
) -> str:
    from transformers import AutoModelForCausalLM

    peer = AutoModelForCausalLM.from_pretrained(model, dtype=dtype).to(device).eval()
    # Each has its sequences, their prompts' tokens, and their new tokens.
    workloads = {
        f"Prefill {size // 8}": (1, size // 8, 1),
        f"Decode {size // 32}": (1, 8, size // 32),
        f"Decode {size // 32}, 16 sequences": (16, 8, size // 32),
    }
    options = {"device": device, "enable_prefix_caching": False, "kv_cache_tokens": max(size, 1024)}
    llms = {each: braze.LLM(model, quantization=each, **options) for each in ("none", "int8")}
    rows = []
    for name, (sequences, length, new) in workloads.items():
        progress(name)
        ids = torch.randint(peer.config.vocab_size, (sequences, length), device=device)
        prompts = [{"prompt_token_ids": row} for row in ids.tolist()]
        params = braze.SamplingParams(max_tokens=new, temperature=0, ignore_eos=True)
        calls = {each: functools.partial(llms[each].generate, prompts, params) for each in llms}
        calls["transformers"] = functools.partial(
            peer.generate,
            ids,
            attention_mask=torch.ones_like(ids),
            min_new_tokens=new,
            max_new_tokens=new,
            do_sample=False,
            pad_token_id=0,
        )
        times = race(calls, device, rounds)
        baseline, tokens = times.pop("transformers"), sequences * (length if new == 1 else new)
        ratios = [f"{baseline / each:.2f}" for each in times.values()]
        rows.append([name, f"{tokens / baseline:,.0f}", *ratios])
    header = ["Workload", "transformers, tokens/s", "Braze, unquantised", "Braze, int8"]
    return table(f"Speed over transformers' generate in {dtype}, on {model}", header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--device", help="default: the GPU with most free memory")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--size", type=positive, default=4096, help="scales every workload")
    parser.add_argument("--rounds", type=positive, default=5, help="default: 5")
    arguments = parser.parse_args()
    if arguments.size < 64:
        parser.error("--size must be at least 64")
    try:
        device = runtime.resolve_device(arguments.device)
    except braze.BrazeError as error:
        parser.error(str(error))
    if device.type == "cpu" and arguments.device is None:
        parser.error("there is no GPU; --device cpu runs the same workloads on the CPU")
    # Half precision is PyTorch's fastest on a GPU, and its slowest on most CPUs.
    dtype = torch.float32 if device.type == "cpu" else torch.float16
    torch.manual_seed(0)
    machine = describe_machine(["braze", "torch", "triton", "transformers"])
    print(f"{device}: {runtime.properties(device).name}. Host: {machine}")
    print(f"Rounds: {arguments.rounds}, interleaved.\n")
    with torch.inference_mode():
        print(operator_table(device, dtype, arguments.size, arguments.rounds), flush=True)
        print(model_table(arguments.model, device, dtype, arguments.size, arguments.rounds))


if __name__ == "__main__":
    main()
