"""The recurrent operators at the widths of released models, against the machine's limits.

A prompt is bound by arithmetic. A decoded token is bound by memory, so it is timed over enough
layers that no state stays in a cache.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import torch

from benchmarks.harness import describe_machine, interleave, medians, positive, table
from braze import ops, runtime
from braze.backends.cpu.kernels.limits import memory_bandwidth, peak_arithmetic
from braze.runtime.memory import allocate

SCANS = {  # groups, heads, key size, value size
    "Delta rule, Qwen3.5-0.8B": (16, 16, 128, 128),
    "Delta rule, Qwen3.5-4B": (16, 32, 128, 128),
    "Mamba-2, Granite-4.0-H-Micro": (1, 64, 128, 64),
}
PROMPT = 512
COLD_BYTES = 400 << 20


def record_layers(name: str, tokens: int, layers: int) -> runtime.LaunchGraph:
    """Inputs are columns of one matrix, as a model's are."""
    groups, heads, key_size, value_size = SCANS[name]
    widths = groups * key_size, groups * key_size, heads * value_size, heads, heads
    query, key, value, beta, dt = torch.randn(tokens, sum(widths)).split(widths, dim=1)
    query, key = (each.unflatten(1, (groups, -1)) for each in (query, key))
    value = value.unflatten(1, (heads, -1))
    bias, rate, skip = torch.randn(heads), -torch.rand(heads), torch.randn(heads)
    if name.startswith("Delta"):
        scan = partial(ops.gated_delta_rule, query, key, value, beta, dt, bias, rate)
    else:
        scan = partial(ops.mamba2_scan, value, key, query, dt, bias, rate, skip)
    states = allocate((layers, 1, heads, key_size, value_size), torch.float32).zero_()
    out = allocate(value.shape, torch.float32)
    starts, page = torch.tensor([0, tokens]), torch.tensor([0])
    with runtime.record() as graph:
        for layer in states:
            scan(layer, starts, page, page, out=out)
    return graph


def seconds(run: Callable[[], object], _round_number: int) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def measure(name: str, rounds: int) -> list[str]:
    _, heads, key_size, value_size = SCANS[name]
    elements = heads * key_size * value_size
    layers = COLD_BYTES // (4 * elements)
    runs = {
        "prompt": partial(seconds, record_layers(name, PROMPT, 4).replay),
        "token": partial(seconds, record_layers(name, 1, layers).replay),
        "peak": lambda _: peak_arithmetic("none"),
        "bandwidth": lambda _: memory_bandwidth(),
    }
    found = medians(interleave(runs, rounds))
    prompt, token = found["prompt"] / 4, found["token"] / layers
    # For each element of the state: its decay, its update, and a sum for the query and the key.
    instructions = PROMPT * elements * (4 if name.startswith("Delta") else 3)
    return [
        name,
        f"{prompt * 1e3:.2f}",
        f"{2 * instructions / found['peak'] / prompt:.0%}",
        f"{token * 1e6:.0f}",
        f"{4 * elements / found['bandwidth'] / token:.0%}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recurrent", description=__doc__)
    parser.add_argument("--rounds", type=positive, default=7, help="default: 7")
    rounds = parser.parse_args().rounds
    torch.manual_seed(0)
    with torch.inference_mode():
        rows = [measure(name, rounds) for name in SCANS]
    print(f"{describe_machine(['braze', 'torch'])} Rounds: {rounds}, interleaved.\n")
    header = ["Scan", f"{PROMPT} tokens, ms", "Of the peak", "One token, µs", "Of the time to read"]
    print(table("One layer's scan", header, rows))


if __name__ == "__main__":
    main()
