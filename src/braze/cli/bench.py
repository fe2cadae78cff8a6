"""`braze bench`: prefill is held against peak arithmetic, and decode against memory bandwidth."""

import random
import statistics
import time
from collections import Counter

from rich import box
from rich.console import Console
from rich.table import Column, Table

from braze import runtime
from braze.errors import ArgumentError
from braze.llm import LLM, SamplingParams
from braze.llm.progress import progress_bar
from braze.ops.limits import memory_bandwidth, peak_arithmetic
from braze.runtime.processor import compute_units, processor

_PREFILL_TOKENS = 512
_DECODE_TOKENS = 128
_ROUNDS = 3


def report(llm: LLM) -> None:
    prompt = min(_PREFILL_TOKENS, llm.max_model_len - 1)
    steps = min(_DECODE_TOKENS, llm.max_model_len - 1)
    if not steps:
        raise ArgumentError("the model's context is too short to measure")
    rounds = []
    with progress_bar("Measuring", _ROUNDS + 1) as advance:
        for _ in range(_ROUNDS):
            # With a prompt of one token, every step is a decode step.
            rounds.append((_seconds(llm, prompt, 1), _seconds(llm, 1, steps)))
            advance(1)
        with runtime.profile() as prefill_kernels:
            _seconds(llm, prompt, 1)
        with runtime.profile() as decode_kernels:
            _seconds(llm, 1, steps)
    prefill, decode = map(statistics.median, zip(*rounds, strict=True))

    speeds = _table("Workload", "Tokens/s", "Reached", "Limit", "Share")
    prefill_row = [f"Prefill, {prompt} tokens", f"{prompt / prefill:.1f}"]
    decode_row = [f"Decode, {steps} tokens", f"{steps / decode:.1f}"]
    where = str(llm.device)
    if llm.device.type == "cpu":  # The limits are the host's.
        where = f"{processor().name}, {compute_units()} threads"
        arithmetic = llm.config.prefill_operations(prompt) / prefill
        prefill_row += _against(arithmetic, peak_arithmetic(llm.quantization), "GOP/s")
        decode_row += _against(llm.weight_bytes * steps / decode, memory_bandwidth(), "GB/s")
    speeds.add_row(*prefill_row)
    speeds.add_row(*decode_row)

    console = Console(highlight=False, markup=False)
    console.print(f"{where}; quantization {llm.quantization}; medians of {_ROUNDS} rounds")
    console.print(speeds, _kernels(prefill_kernels, decode_kernels, steps))


def _seconds(llm: LLM, prompt_tokens: int, new_tokens: int) -> float:
    prompt = random.choices(range(llm.config.vocab_size), k=prompt_tokens)
    params = SamplingParams(max_tokens=new_tokens, temperature=0, ignore_eos=True)
    start = time.perf_counter()
    llm.generate({"prompt_token_ids": prompt}, params)
    return time.perf_counter() - start


def _against(reached: float, limit: float, unit: str) -> list[str]:
    return [f"{reached / 1e9:.1f} {unit}", f"{limit / 1e9:.1f} {unit}", f"{reached / limit:.0%}"]


def _kernels(prefill: dict[str, float], decode: dict[str, float], steps: int) -> Table:
    table = _table("Kernel", "Prefill, ms", "Share", "Decode, ms/token", "Share")
    for name, _ in (Counter(prefill) + Counter(decode)).most_common():
        cells = []
        for times, count in ((prefill, 1), (decode, steps)):
            seconds = times.get(name, 0.0)
            cells += [f"{seconds / count * 1e3:.3f}", f"{seconds / sum(times.values()):.1%}"]
        table.add_row(name, *cells)
    return table


def _table(label: str, *figures: str) -> Table:
    return Table(label, *(Column(name, justify="right") for name in figures), box=box.SIMPLE)
