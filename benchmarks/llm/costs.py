"""What Braze with int8 weights pays for sampling, long prompts, memory and starting up.

Each part takes a model and a number of rounds, and returns its figures by label.
"""

import functools
import os
import subprocess
import sys
import tempfile
import time

from benchmarks.harness import interleave, medians
from benchmarks.llm.engines import CONTENDERS
from benchmarks.llm.models import checkpoint, kv_bytes, prefill_operations, read_config
from benchmarks.llm.speed import tokens_per_second
from benchmarks.llm.workloads import WARM_UP, WORKLOADS, Workload

BRAZE = CONTENDERS["braze-int8"]
SHORT, LONG = WORKLOADS["prefill"], Workload("Prefill 5,120", 5120)
NUCLEUS = {"temperature": 0.8, "top_p": 0.95}
MB = 1e6

BRAZE_ANSWER = """
import sys, braze
llm = braze.LLM(sys.argv[1], quantization="int8", device="cpu")
params = braze.SamplingParams(max_tokens=int(sys.argv[2]), temperature=0, ignore_eos=True)
print(repr(llm.generate("What is the capital of France?", params)[0].outputs[0].text), flush=True)
"""
TRANSFORMERS_FIRST_TOKEN = """
import sys, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=sys.argv[2])
inputs = tokenizer("What is the capital of France?", return_tensors="pt")
tokens = model.generate(**inputs, max_new_tokens=1, do_sample=False)
print(repr(tokenizer.decode(tokens[0, -1:])), flush=True)
"""
TORCH_PEAK_MEMORY = """
import torch
from benchmarks.llm.resident import peak_bytes
print(peak_bytes())
"""


def sampling(model: str, rounds: int) -> dict[str, float]:
    with BRAZE.start(model) as worker:
        run = functools.partial(tokens_per_second, model, worker)
        run(WARM_UP, 0, NUCLEUS)
        runs = {
            "greedy": lambda number: run(WORKLOADS["decode"], number),
            "sampled": lambda number: run(WORKLOADS["decode"], number, NUCLEUS),
        }
        speed = medians(interleave(runs, rounds))
    return {
        "Greedy, tokens/s": speed["greedy"],
        "Temperature {temperature} and top-p {top_p}, tokens/s".format(**NUCLEUS): speed["sampled"],
        "Speed lost, %": 100 * (1 - speed["sampled"] / speed["greedy"]),
    }


def scaling(model: str, rounds: int) -> dict[str, float]:
    with BRAZE.start(model) as worker:
        run = functools.partial(tokens_per_second, model, worker)
        run(WARM_UP, 0)
        runs = {
            "short": lambda number: SHORT.prompt_tokens / run(SHORT, number),
            "long": lambda number: LONG.prompt_tokens / run(LONG, number),
        }
        seconds = medians(interleave(runs, rounds))
    operations = functools.partial(prefill_operations, read_config(model))
    arithmetic_growth = operations(LONG.prompt_tokens) / operations(SHORT.prompt_tokens)
    time_growth = seconds["long"] / seconds["short"]
    return {
        f"{SHORT.title}, s": seconds["short"],
        f"{LONG.title}, s": seconds["long"],
        "Growth of time": time_growth,
        "Growth of arithmetic": arithmetic_growth,
        "Time's growth over arithmetic's": time_growth / arithmetic_growth,
    }


def memory(model: str, _rounds: int) -> dict[str, float]:
    with BRAZE.start(model) as worker:  # Fills the kernel cache.
        tokens_per_second(model, worker, WARM_UP, 0)
    with BRAZE.start(model, enable_prefix_caching=False) as worker:
        tokens_per_second(model, worker, WARM_UP, 0)
        tokens_per_second(model, worker, SHORT, 0)
        peak, weights = worker.call("peak_bytes"), worker.call("weight_bytes")
        # Otherwise the peak of loading could hide what a longer prompt adds.
        worker.call("reset_peak")
        tokens_per_second(model, worker, SHORT, 1)
        short_peak = worker.call("peak_bytes")
        tokens_per_second(model, worker, LONG, 0)
        growth = worker.call("peak_bytes") - short_peak
    torch_peak = int(subprocess.check_output([sys.executable, "-c", TORCH_PEAK_MEMORY]))
    config = read_config(model)
    kv = kv_bytes(config, SHORT.prompt_tokens)
    return {
        "Peak through loading and a 512-token prompt, MB": peak / MB,
        "Budget: torch + 1.5 x weights + KV + 150, MB": (torch_peak + 1.5 * weights + kv) / MB
        + 150,
        "`import torch`, MB": torch_peak / MB,
        "Packed weights, MB": weights / MB,
        "Growth of the peak from 512 to 5,120 tokens, MB": growth / MB,
        "Growth of the KV cache, MB": (kv_bytes(config, LONG.prompt_tokens) - kv) / MB,
    }


def seconds_to_answer(script: str, model: str, argument: str, **environment: str) -> float:
    """From the start of a new Python process to the first line that it prints."""
    command = [sys.executable, "-c", script, checkpoint(model), argument]
    with tempfile.TemporaryFile("w+") as errors:
        began = time.perf_counter()
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=errors, env=os.environ | environment
        ) as process:
            process.stdout.readline()
            elapsed = time.perf_counter() - began
            process.communicate()
        if process.returncode:
            errors.seek(0)
            raise RuntimeError(f"The timed process failed.\n{errors.read()}")
    return elapsed


def startup(model: str, rounds: int) -> dict[str, float]:
    runs = {
        "braze": lambda _: seconds_to_answer(BRAZE_ANSWER, model, "1"),
        "float32": lambda _: seconds_to_answer(TRANSFORMERS_FIRST_TOKEN, model, "float32"),
        "bfloat16": lambda _: seconds_to_answer(TRANSFORMERS_FIRST_TOKEN, model, "bfloat16"),
    }
    runs["braze"](0)  # Fills the kernel cache.
    seconds = medians(interleave(runs, rounds))
    transformers = min(seconds["float32"], seconds["bfloat16"])
    return {
        "Braze, warm kernel cache, s": seconds["braze"],
        "transformers, the faster of fp32 and bf16, s": transformers,
        "Braze over transformers": seconds["braze"] / transformers,
    }


def cold_cache(model: str, rounds: int) -> dict[str, float]:
    answer = functools.partial(
        seconds_to_answer, BRAZE_ANSWER, model, "16", BRAZE_WEIGHT_CACHE_SIZE="0"
    )

    def cold(_: int) -> float:
        with tempfile.TemporaryDirectory() as empty:
            return answer(BRAZE_CACHE_DIR=empty)

    answer()  # Fills the kernel cache.
    seconds = medians(interleave({"warm": lambda _: answer(), "cold": cold}, rounds))
    return {
        "Warm kernel cache, s": seconds["warm"],
        "Empty kernel cache, s": seconds["cold"],
        "Added, s": seconds["cold"] - seconds["warm"],
    }


PARTS = {
    "sampling": ("Cost of sampling", sampling),
    "scaling": ("Time from 512 to 5,120 prompt tokens", scaling),
    "memory": ("Resident memory", memory),
    "startup": ("Process start to first token", startup),
    "cold-cache": ("Process start to a 16-token answer", cold_cache),
}
