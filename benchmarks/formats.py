"""The matrix products of a Llama layer in each weight format, on one thread."""

import argparse
import functools
import time

import torch

from benchmarks.harness import describe_machine, interleave, medians, positive, table
from braze import ops, runtime
from braze.conformance.data import Data
from braze.conformance.quantized import FORMATS, random_matrix

SHAPES = [(6144, 2048), (2048, 2048), (16384, 2048), (2048, 8192)]  # SmolLM2-1.7B's
LAYERS = 3  # Enough that a decode step reads memory, and not the cache.
PREFILL_ROWS = 256
USUAL = ["int4", "int8", "Q4_K", "Q6_K", "Q4_0", "Q8_0", "awq", "fp8"]


def packed(format: str, rows: int, columns: int) -> ops.PackedWeight:
    if format in FORMATS:
        data = Data(0, torch.device("cpu"), "dense")
        return ops.pack_weight(random_matrix(data, format, rows, columns))
    return ops.pack_weight(torch.randn(rows, columns), format)


def recorded(weights: list[ops.PackedWeight], rows: int) -> runtime.LaunchGraph:
    inputs = [torch.randn(rows, weight.in_features) for weight in weights]
    with runtime.record() as graph:
        products = [ops.linear(x, weight) for x, weight in zip(inputs, weights, strict=True)]
    exact = inputs[1] @ weights[1].unpack().float().T  # What is timed is right.
    assert (products[1] - exact).norm() < 0.02 * exact.norm()
    return graph


def seconds(graph: runtime.LaunchGraph, _round_number: int) -> float:
    began = time.thread_time()
    graph.replay()
    return time.thread_time() - began


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.formats", description=__doc__)
    parser.add_argument("formats", nargs="*", default=USUAL, help=f"default: {' '.join(USUAL)}")
    parser.add_argument("--rounds", type=positive, default=9, help="default: 9")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    decode, prefill, nbytes = {}, {}, {}
    for format in arguments.formats:
        layer = [packed(format, *shape) for shape in SHAPES]
        copies = [ops.restore_weight(*each.stored()) for each in layer * (LAYERS - 1)]
        decode[format] = functools.partial(seconds, recorded(layer + copies, 1))
        prefill[format] = functools.partial(seconds, recorded(layer, PREFILL_ROWS))
        nbytes[format] = sum(weight.nbytes for weight in layer)
    steps = medians(interleave(decode, 10 * arguments.rounds))
    prompts = medians(interleave(prefill, arguments.rounds))
    count = sum(rows * columns for rows, columns in SHAPES)
    rows = [
        [
            format,
            f"{8 * size / count:.2f}",
            f"{steps[format] / LAYERS * 1e3:.2f}",
            f"{size * LAYERS / steps[format] / 1e9:.1f}",
            f"{prompts[format] * 1e3:.0f}",
        ]
        for format, size in nbytes.items()
    ]
    print(f"{describe_machine(['braze', 'torch'])} Rounds: {arguments.rounds}, interleaved.\n")
    header = ["Format", "Bits a weight", "1 row, ms", "GB/s", f"{PREFILL_ROWS} rows, ms"]
    print(table("Processor time of a layer's products", header, rows))


if __name__ == "__main__":
    main()
