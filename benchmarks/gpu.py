"""Braze on a GPU: operators against PyTorch eager, and a language model against transformers."""

import argparse
import functools
import math
import time
import traceback
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F

import braze
from benchmarks.harness import describe_machine, interleave, medians, positive, progress, table
from braze import ops, runtime, settings
from braze.runtime.arithmetic import cdiv

Call = Callable[[], object]
Normal = Callable[..., torch.Tensor]
SAMPLE_SECONDS = 0.1
HEADS, HEAD_SIZE, PAGE_SIZE = 16, 128, 32
# How far a result may lie from eager's, as a share of its norm.
TOLERANCES = {"int8": 0.03, "int4": 0.15}
MODE = "reduce-overhead"  # With CUDA graphs.
PLAIN = {"method": "none"}  # The peers do not speculate.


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

    def fused_gelu() -> torch.Tensor:
        with settings.override(fusion_min_elements=0), braze.fuse():
            return gelu()

    yield f"fused hand-written GELU, {size} x {size}", fused_gelu, gelu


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
    pages = cdiv(size, PAGE_SIZE)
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
    """The median seconds of each call. One that raises is reported, and gets NaN."""
    runs = {}
    for name, call in calls.items():
        try:
            seconds(call, device, 2)  # Compiles, and then captures.
            repeats = math.ceil(SAMPLE_SECONDS / seconds(call, device, 1))
        except Exception:
            progress(f"{name} failed:\n{traceback.format_exc(limit=-3)}")
        else:
            runs[name] = functools.partial(seconds, call, device, repeats)
    return dict.fromkeys(calls, math.nan) | (medians(interleave(runs, rounds)) if runs else {})


def print_row(label: str, *figures: tuple[float, str]) -> bool:
    """Each figure comes with its format. Returns whether all were measured."""
    cells = ["failed" if math.isnan(value) else format(value, spec) for value, spec in figures]
    print(f"| {' | '.join([label, *cells])} |", flush=True)
    return "failed" not in cells


def checked(name: str, ours: Call, eager: Call) -> Call:
    """`ours`, which raises at its first call if the result is not eager's."""

    @functools.cache
    def check() -> None:
        actual, expected = ours().float(), eager().float()
        error = float((actual - expected).norm() / expected.norm())
        if not error <= TOLERANCES.get(name.rsplit(maxsplit=1)[-1], 0.005):
            raise ArithmeticError(f"it differs from PyTorch's result by {error:.3f} of its norm")

    return lambda: check() or ours()


def time_operators(device: torch.device, dtype: torch.dtype, size: int, rounds: int) -> bool:
    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=dtype, device=device)

    header = ["Operator", "Braze, µs", "PyTorch, µs", "Speed-up"]
    print(table(f"Operators against PyTorch eager, in {dtype}", header, []), end="")
    is_whole = True
    for family in (linears, row_operators, attention):
        for name, ours, eager in family(normal, size):
            calls = {name: checked(name, ours, eager), "PyTorch": eager}
            own, peer = race(calls, device, rounds).values()
            figures = (own * 1e6, ",.0f"), (peer * 1e6, ",.0f"), (peer / own, ".2f")
            is_whole &= print_row(name, *figures)
    return is_whole


def time_model(
    model: str, device: torch.device, dtype: torch.dtype, size: int, rounds: int, compiler: str
) -> bool:
    from transformers import AutoModelForCausalLM, CompileConfig

    # A compiled step keeps the addresses of its cache, so each peer is a model of its own.
    def peer(**options: object) -> Callable[..., object]:
        loaded = AutoModelForCausalLM.from_pretrained(model, dtype=dtype).to(device).eval()
        return functools.partial(loaded.generate, do_sample=False, pad_token_id=0, **options)

    compiled = CompileConfig(backend=compiler, mode=None if compiler != "inductor" else MODE)
    compiled._compile_all_devices = True  # Or on some devices it is left out with only a warning.
    peers = {
        "transformers": peer(),
        "with a static cache": peer(cache_implementation="static", disable_compile=True),
        "and torch.compile": peer(cache_implementation="static", compile_config=compiled),
    }
    options = {"device": device, "enable_prefix_caching": False, "kv_cache_tokens": max(size, 1024)}
    llms = {
        f"Braze, {each}": braze.LLM(model, quantization=each, speculative_config=PLAIN, **options)
        for each in ("none", "int8", "int4")
    }
    # Each has its sequences, their prompts' tokens, and their new tokens.
    workloads = {
        f"Prefill {size // 8}": (1, size // 8, 1),
        f"Decode {size // 32}": (1, 8, size // 32),
        f"Decode {size // 32}, 16 sequences": (16, 8, size // 32),
    }
    title = f"Tokens/s on {model}. transformers is in {dtype}, and compiles only its decode steps"
    header = ["Workload", *peers, *llms, "Braze, none, over the best peer"]
    print("\n" + table(title, header, []), end="")
    is_whole, vocab_size = True, llms["Braze, none"].config.vocab_size
    for name, (sequences, length, new) in workloads.items():
        ids = torch.randint(vocab_size, (sequences, length), device=device)
        prompts = [{"prompt_token_ids": row} for row in ids.tolist()]
        params = braze.SamplingParams(max_tokens=new, temperature=0, ignore_eos=True)
        asked = {"attention_mask": torch.ones_like(ids), "min_new_tokens": new}
        calls = {x: functools.partial(peers[x], ids, max_new_tokens=new, **asked) for x in peers}
        calls |= {each: functools.partial(llms[each].generate, prompts, params) for each in llms}
        torch.compiler.reset()  # Each workload gets code for its own shapes.
        tokens = sequences * (length if new == 1 else new)
        speeds = {each: tokens / took for each, took in race(calls, device, rounds).items()}
        best = max((speeds[x] for x in peers if not math.isnan(speeds[x])), default=math.nan)
        figures = [(each, ",.0f") for each in speeds.values()]
        is_whole &= print_row(name, *figures, (speeds["Braze, none"] / best, ".2f"))
    return is_whole


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--device", help="default: the GPU with most free memory")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--size", type=positive, default=4096, help="scales every workload")
    parser.add_argument("--rounds", type=positive, default=5, help="default: 5")
    parser.add_argument("--compiler", default="inductor", help="torch.compile's backend")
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
        is_whole = time_operators(device, dtype, arguments.size, arguments.rounds)
    sizes = arguments.size, arguments.rounds
    is_whole &= time_model(arguments.model, device, dtype, *sizes, arguments.compiler)
    return int(not is_whole)


if __name__ == "__main__":
    raise SystemExit(main())
