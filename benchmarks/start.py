"""From the start of a process to its first token, beside llama.cpp; and memory while loading.

Run as `python -m benchmarks.start`, on Linux. The first run also makes llama.cpp's files.
"""

import argparse
import compileall
import functools
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks.harness import cores, describe_machine, interleave, positive, progress, table
from benchmarks.llm.models import CACHE, REPOSITORIES, checkpoint

MB = 1e6
PROMPT = "What is the capital of France?"
PARTS = {
    "Python": "python",
    "`import torch`": "torch",
    "Braze's imports": "imports",
    "Config and tokenizer": "files",
    "Mapping and checking weights": "weights",
    "Loading kernels, and a warm-up": "warm-up",
    "The rest of `LLM(...)`": "rest",
    "The prompt": "prompt",
}

# Each script gets its parent's clock, which is the system's, and prints its figures as JSON.
BRAZE = """
import sys, time
marks, figures = [float(sys.argv[1])], {}
def mark(name):
    marks.append(time.monotonic())
    figures[name] = marks[-1] - marks[-2]
def timed(owner, method, name):
    inner, figures[name] = getattr(owner, method), 0.0
    def outer(*arguments):
        began = time.monotonic()
        result = inner(*arguments)
        figures[name] += time.monotonic() - began
        return result
    setattr(owner, method, outer)
mark("python")
import torch
from benchmarks.llm.resident import peak_bytes
figures["torch bytes"] = peak_bytes()
mark("torch")
from braze import LLM, SamplingParams
from braze.llm.loading import ModelFiles
from braze.runtime.weight_cache import WeightCache
mark("imports")
timed(ModelFiles, "__init__", "files")
timed(WeightCache, "get", "weights")
timed(LLM, "_warm_up", "warm-up")
llm = LLM(sys.argv[2], quantization=sys.argv[3], device="cpu")
mark("rest")
llm.generate(sys.argv[4], SamplingParams(max_tokens=1, temperature=0))
mark("prompt")
figures["rest"] -= figures["files"] + figures["weights"] + figures["warm-up"]
figures |= {"total": marks[-1] - marks[0], "after torch": marks[-1] - marks[2]}
import json
print(json.dumps(figures | {"peak": peak_bytes(), "packed": llm.weight_bytes}))
"""
LLAMA_CPP = """
import json, sys, time, llama_cpp
threads = {"n_threads": int(sys.argv[3]), "n_threads_batch": int(sys.argv[3])}
llama_cpp.Llama(sys.argv[2], verbose=False, **threads)(sys.argv[4], max_tokens=1, temperature=0)
print(json.dumps({"total": time.monotonic() - float(sys.argv[1])}))
"""
DECODE = """
import json, sys, time
from benchmarks.harness import interleave, medians
from braze import LLM, SamplingParams, settings
def load(**overrides):
    with settings.override(**overrides):
        llm = LLM(sys.argv[2], quantization=sys.argv[3], device="cpu")
    def speed(_):
        began, params = time.perf_counter(), SamplingParams(max_tokens=16, ignore_eos=True)
        llm.generate({"prompt_token_ids": [1]}, params)
        return 16 / (time.perf_counter() - began)
    return speed
print(json.dumps(medians(interleave({"mapped": load(), "own": load(weight_cache_size=0)}, 6))))
"""


def run(cache: str, script: str, *arguments: object) -> dict[str, float]:
    command = [sys.executable, "-c", script, str(time.monotonic()), *map(str, arguments), PROMPT]
    return json.loads(subprocess.check_output(command, env=os.environ | {"BRAZE_CACHE_DIR": cache}))


def measure(model: str, formats: list[str], rounds: int, cache: str) -> dict[str, dict]:
    """For each format: its first start, medians of later ones, llama.cpp's, and decoding."""
    from benchmarks.llm.engines.llama_cpp import quantized_file

    checkpoint(model)
    results = {}
    for format in formats:
        progress(format)
        peer = quantized_file(model, "Q8_0" if format == "int8" else "Q4_K_M")
        arguments = (peer, "auto") if format == "Q4_K_M" else (REPOSITORIES[model], format)
        braze = functools.partial(run, cache, BRAZE, *arguments)
        llama_cpp = functools.partial(run, cache, LLAMA_CPP, peer, cores())
        first = braze()
        llama_cpp()  # Brings its file into the page cache.
        runs = {"second": lambda _, f=braze: f(), "llama.cpp": lambda _, f=llama_cpp: f()}
        results[format] = {"first": first, "decode": run(cache, DECODE, *arguments)} | {
            name: {key: statistics.median(each[key] for each in samples) for key in samples[0]}
            for name, samples in interleave(runs, rounds).items()
        }
    return results


def report(results: dict[str, dict]) -> str:
    def row(label: str, start: str, key: str, unit: float = 1, digits: int = 2) -> list[str]:
        return [label, *(f"{each[start][key] / unit:,.{digits}f}" for each in results.values())]

    for each in results.values():
        first = each["first"]
        first["bound"] = first["torch bytes"] + 1.15 * first["packed"] + 300 * MB
    header = ["", *results]
    seconds = [
        row("llama.cpp (Q8_0 beside int8, else Q4_K_M)", "llama.cpp", "total"),
        row("Braze, first start", "first", "total"),
        row("Braze, second start", "second", "total"),
        row("Of that, after `import torch`", "second", "after torch"),
    ]
    parts = [row(label, "second", key) for label, key in PARTS.items()]
    memory = [
        row("Packed weights", "first", "packed", MB, 0),
        row("`import torch` + 1.15 x packed weights + 300", "first", "bound", MB, 0),
        row("First start", "first", "peak", MB, 0),
        row("Second start", "second", "peak", MB, 0),
    ]
    decode = [row("Mapped", "decode", "mapped"), row("With no cache", "decode", "own")]
    return "\n".join(
        [
            table("Process start to first token, s", header, seconds),
            table("Where a second start goes, s", header, parts),
            table("Peak resident memory, MB", header, memory),
            table("Decode, tokens/s", header, decode),
        ]
    )


def main() -> None:
    formats = ["int8", "int4", "Q4_K_M"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["135m", "360m", "1.7b"], default="1.7b")
    parser.add_argument("--formats", nargs="+", choices=formats, default=formats)
    parser.add_argument("--rounds", type=positive, default=3)
    options = parser.parse_args()
    # As pip does on installing. Python may have been told to write no bytecode itself.
    compileall.compile_dir(importlib.util.find_spec("braze").submodule_search_locations[0], quiet=1)
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as cache:  # On the disk of the user's own cache
        results = measure(options.model, options.formats, options.rounds, cache)
    print(describe_machine(["torch", "llama-cpp-python"]), report(results), sep="\n\n")


if __name__ == "__main__":
    main()
