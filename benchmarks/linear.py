"""`braze.ops.linear` with float weights, against PyTorch's fp32 `F.linear`."""

import argparse
import functools
import math
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F

from benchmarks.harness import describe_machine, interleave, medians, positive, table
from braze import ops

SHAPES = [  # rows, inputs, outputs
    (256, 384, 384),
    (256, 576, 1536),
    (256, 4096, 4096),
    (333, 1000, 777),
    (512, 2560, 960),
    (1024, 384, 1536),
    (1024, 1024, 4096),
    (2048, 4096, 1024),
    (4096, 1024, 1024),
    (20000, 128, 128),
]
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
SAMPLE_SECONDS = 0.1


def calls_per_second(call: Callable[[], object], _round_number: int) -> float:
    began, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - began) < SAMPLE_SECONDS:
        call()
        calls += 1
    return calls / elapsed


def measure(rows: int, inputs: int, outputs: int, rounds: int) -> dict[str, float]:
    """GFLOP/s. Both sides allocate their result, and run on PyTorch's one thread pool."""
    x, weight = torch.randn(rows, inputs), torch.randn(outputs, inputs) / math.sqrt(inputs)
    calls = {"torch": functools.partial(F.linear, x, weight)}
    for name, dtype in DTYPES.items():
        narrow_x, plain = x.to(dtype), weight.to(dtype)
        expected = F.linear(narrow_x.float(), plain.float()).to(dtype)
        for label, operand in {
            name: plain,
            f"{name} packed": ops.pack_weight(plain, "none"),
        }.items():
            calls[label] = functools.partial(ops.linear, narrow_x, operand)
            # The first call compiles, and shows that what is timed is right.
            torch.testing.assert_close(calls[label](), expected, atol=1e-3, rtol=1e-2)
    runs = {label: functools.partial(calls_per_second, call) for label, call in calls.items()}
    gigaflop = 2 * rows * inputs * outputs / 1e9
    return {label: rate * gigaflop for label, rate in medians(interleave(runs, rounds)).items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.linear", description=__doc__)
    parser.add_argument("--rounds", type=positive, default=5, help="default: 5")
    parser.add_argument(
        "--shape",
        type=positive,
        nargs=3,
        action="append",
        metavar=("ROWS", "INPUTS", "OUTPUTS"),
        help="a shape to time instead of the usual ones; may be repeated",
    )
    arguments = parser.parse_args()
    torch.manual_seed(0)
    rows = []
    for shape in arguments.shape or SHAPES:
        with torch.inference_mode():
            speeds = measure(*shape, arguments.rounds)
        baseline = speeds.pop("torch")
        ratios = [f"{speed / baseline:.2f}" for speed in speeds.values()]
        rows.append([" x ".join(map(str, shape)), f"{baseline:.0f}", *ratios])
    print(f"{describe_machine(['braze', 'torch'])} Rounds: {arguments.rounds}, interleaved.\n")
    header = ["Rows x inputs x outputs", "PyTorch, GFLOP/s", *speeds]
    print(table("Speed of Braze's linear over PyTorch's in fp32", header, rows))


if __name__ == "__main__":
    main()
