"""`braze.fuse` against eager PyTorch and `torch.compile`'s default backend.

Run it with MALLOC_MMAP_THRESHOLD_ and MALLOC_TRIM_THRESHOLD_ at 1000000000, or page faults slow
eager PyTorch several times over.
"""

import argparse
import copy
import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

import braze
from benchmarks import fusion_chains
from benchmarks.harness import describe_machine, interleave, medians, positive, table

CHAINS = ("gelu", "rms_norm", "softmax", "rotary")
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
DECODER = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENGLISH = Path(__file__).parents[1] / "llm" / "english.txt"


def chain_arguments(name: str, rows: int = 4096, width: int = 1024) -> tuple[torch.Tensor, ...]:
    x, angles = torch.randn(rows, width), torch.randn(rows, width)
    return {
        "gelu": (x,),
        "rms_norm": (x, angles, torch.randn(width)),
        "softmax": (x, angles > 1),
        "rotary": (x, angles.cos(), angles.sin()),
    }[name]


def seconds(call: Callable[[], object], _round_number: int = 0) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def compare(calls: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Median milliseconds, after a call of each that is not timed."""
    for call in calls.values():
        call()
    runs = {label: functools.partial(seconds, call) for label, call in calls.items()}
    return {label: 1e3 * each for label, each in medians(interleave(runs, rounds)).items()}


def chains(names: list[str], rounds: int) -> str:
    rows, ratios = [], []
    for name in names:
        chain, arguments = getattr(fusion_chains, name), chain_arguments(name)
        with braze.fuse() as report:
            result = chain(*arguments)
        torch.testing.assert_close(result, chain(*arguments))
        versions = {"eager": chain, "compiled": torch.compile(chain), "fused": braze.fuse(chain)}
        calls = {label: functools.partial(each, *arguments) for label, each in versions.items()}
        times = compare(calls, 8 * rounds)
        ratios.append([times[peer] / times["fused"] for peer in ("eager", "compiled")])
        rows.append(
            [name, *(f"{x:.2f}" for x in (*times.values(), *ratios[-1])), str(report.kernels)]
        )
    means = (f"{statistics.geometric_mean(each):.2f}" for each in zip(*ratios, strict=True))
    header = ["Chain", "Eager", "torch.compile", "Braze", "Over eager", "Over compile", "Kernels"]
    return table(
        "Milliseconds at 4096x1024", header, [*rows, ["Geometric mean", "", "", "", *means, ""]]
    )


def break_even(names: list[str], rounds: int) -> str:
    """Where fusing starts to pay, which is what `BRAZE_FUSION_MIN_ELEMENTS` should be."""
    sizes, rows = [1 << bits for bits in range(15, 22)], []
    for name in names:
        chain, ratios = getattr(fusion_chains, name), []
        for size in sizes:
            arguments = chain_arguments(name, rows=size // 1024)
            versions = {"eager": chain, "fused": braze.fuse(chain)}
            calls = {label: functools.partial(each, *arguments) for label, each in versions.items()}
            with braze.settings.override(fusion_min_elements=0):
                eager, fused = compare(calls, 8 * rounds).values()
            ratios.append(f"{eager / fused:.2f}")
        rows.append([name, *ratios])
    header = ["Chain", *(f"{size:,}" for size in sizes)]
    return table("Speed over eager, by number of elements", header, rows)


def first_call(name: str, fuser: str) -> float:
    """Seconds to wrap a chain and call it, which includes importing all but `torch` and `braze`."""
    chain, arguments = getattr(fusion_chains, name), chain_arguments(name)
    return seconds(lambda: (braze.fuse if fuser == "braze" else torch.compile)(chain)(*arguments))


def first_calls(names: list[str], _rounds: int) -> str:
    def in_new_process(name: str, fuser: str) -> float:
        code = f"from {__spec__.name} import first_call; print(first_call({name!r}, {fuser!r}))"
        with tempfile.TemporaryDirectory() as empty:
            # Inductor keeps its precompiled headers in the temporary folder.
            folders = dict.fromkeys(("BRAZE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"), empty)
            return float(
                subprocess.check_output([sys.executable, "-c", code], env=os.environ | folders)
            )

    rows = []
    for name in names:
        ours, theirs = (in_new_process(name, fuser) for fuser in ("braze", "inductor"))
        rows.append([name, f"{theirs:.1f}", f"{ours:.2f}", f"{theirs / ours:.0f}"])
    header = ["Chain", "torch.compile", "Braze", "Ratio"]
    return table("Seconds for the first call, on empty caches", header, rows)


def encoder(_names: list[str], rounds: int) -> str:
    from transformers import AutoModel, AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(ENCODER)(ENGLISH.read_text(), verbose=False).input_ids
    ids = torch.tensor(tokens[: 8 * 128]).view(8, 128)
    model = AutoModel.from_pretrained(ENCODER, dtype=torch.float32)
    half = copy.deepcopy(model).bfloat16()
    models = {
        "eager fp32": model,
        "fused fp32": braze.fuse(model),
        "fused int8": braze.fuse(braze.quantize(copy.deepcopy(model), "int8")),
        "eager bf16": half,
        "fused bf16": braze.fuse(half),
    }

    def embed(each: torch.nn.Module) -> torch.Tensor:
        return each(ids, attention_mask=torch.ones_like(ids)).last_hidden_state.float().mean(1)

    times = compare({name: functools.partial(embed, each) for name, each in models.items()}, rounds)
    rows = []
    for name, each in models.items():
        ratio = times["eager bf16" if "bf16" in name else "eager fp32"] / times[name]
        similarity = torch.cosine_similarity(embed(each), embed(model)).mean()
        rows.append([name, f"{times[name]:.0f}", f"{ratio:.2f}", f"{similarity:.5f}"])
    header = ["Run", "Milliseconds", "Over eager", "Cosine to eager fp32"]
    return table("all-MiniLM-L6-v2, 8 sequences of 128 tokens", header, rows)


def small_batches(_names: list[str], rounds: int) -> str:
    from transformers import AutoModel

    picture, rows = torch.randn(1, 3, 224, 224), []
    inputs = {
        ENCODER: torch.randint(1000, (2, 128)),
        "google/vit-base-patch16-224": picture,
        "microsoft/resnet-50": picture,
    }
    for name, x in inputs.items():
        model = AutoModel.from_pretrained(name, dtype=torch.float32)
        versions = {"eager": model, "fused": braze.fuse(model)}
        calls = {label: functools.partial(each, x) for label, each in versions.items()}
        eager, fused = compare(calls, rounds).values()
        shape = "x".join(map(str, x.shape))
        rows.append([name, shape, f"{eager:.0f}", f"{fused:.0f}", f"{eager / fused:.2f}"])
    header = ["Model", "Input", "Eager", "Fused", "Over eager"]
    return table("Small batches in fp32, milliseconds", header, rows)


def decoder(_names: list[str], rounds: int) -> str:
    from transformers import AutoModelForCausalLM

    rows, count = [], 6
    options = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False}
    prompt = torch.tensor([[6403, 1980, 253, 655]])
    for dtype in (torch.float32, torch.bfloat16):
        model = AutoModelForCausalLM.from_pretrained(DECODER, dtype=dtype)
        versions = {"eager": model, "fused": braze.fuse(model)}
        calls = {
            name: functools.partial(x.generate, prompt, **options) for name, x in versions.items()
        }
        eager, fused = compare(calls, rounds).values()
        rows.append(
            [
                str(dtype),
                f"{eager / count:.1f}",
                f"{fused / count:.1f}",
                f"{fused / eager - 1:+.1%}",
            ]
        )
    header = ["Weights", "Eager", "Fused", "Cost"]
    return table("SmolLM2-135M-Instruct, milliseconds a token", header, rows)


PARTS = {
    "chains": chains,
    "break-even": break_even,
    "first-calls": first_calls,
    "encoder": encoder,
    "small-batches": small_batches,
    "decoder": decoder,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fusion", description=__doc__)
    parser.add_argument("--part", choices=PARTS, action="append", help="default: all")
    parser.add_argument("--chain", choices=CHAINS, action="append", help="default: all")
    parser.add_argument("--rounds", type=positive, default=9, help="default: 9")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    print(f"{describe_machine(['braze', 'torch', 'transformers'])} Runs are interleaved.\n")
    for part in arguments.part or PARTS:
        with torch.inference_mode():
            print(PARTS[part](arguments.chain or list(CHAINS), arguments.rounds), flush=True)


if __name__ == "__main__":
    main()
