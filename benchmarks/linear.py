"""`braze.ops.linear` against PyTorch's fp32 `F.linear`, and against the oneDNN in PyTorch.

PyTorch takes MKL for `F.linear` on x86, which is slow on AMD's processors. oneDNN is not.
"""

import argparse
import itertools
import math
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import braze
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
AWKWARD_SHAPES = [
    (4096, 1024, 1),
    (4096, 1024, 10),
    (4096, 768, 80),
    (4096, 3, 256),
    (4096, 16, 1024),
    (256, 64, 64),
    (256, 16384, 64),
    (257, 1001, 259),
]
MODEL_LAYERS = [  # inputs, outputs, what follows the bias
    (384, 384, "residual"),
    (384, 1536, "gelu"),
    (768, 3072, "gelu"),
]
MODEL_ROWS = (1, 24, 257, 300)
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
SAMPLE_SECONDS = 0.05
UNCACHED_BYTES = 128 << 20

Call = Callable[[], object]
Row = tuple[str, dict[str, str]]


def seconds_per_call(call: Call, _round_number: int) -> float:
    began, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - began) < SAMPLE_SECONDS:
        call()
        calls += 1
    return elapsed / calls


def time_all(calls: Mapping[str, Call], rounds: int) -> dict[str, float]:
    """Seconds. Every side allocates its result, and runs on PyTorch's one thread pool."""
    runs = {label: partial(seconds_per_call, call) for label, call in calls.items()}
    return medians(interleave(runs, rounds))


def onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None, follows: str = "") -> Tensor:
    linear = torch.ops.mkldnn._linear_pointwise
    if follows == "residual":
        return linear.binary(x, x, weight, bias, "add")
    return linear(x, weight, bias, follows or "none", [], "none")


def operands(rows: int, inputs: int, outputs: int) -> tuple[Tensor, Tensor]:
    return torch.randn(rows, inputs), torch.randn(outputs, inputs) / math.sqrt(inputs)


def compare(x: Tensor, weight: Tensor, ours: Mapping[str, Call], rounds: int) -> dict[str, str]:
    calls = {"PyTorch": partial(F.linear, x, weight)}
    if torch.backends.mkldnn.is_available():
        calls["oneDNN"] = partial(onednn, x, weight)
    expected = F.linear(x, weight)
    for call in (*calls.values(), *ours.values()):
        result = call()  # The first call compiles, and shows that what is timed is right.
        tolerance = max(8 * torch.finfo(result.dtype).eps, 1e-4)
        torch.testing.assert_close(result.float(), expected, atol=tolerance, rtol=tolerance)
    seconds = time_all({**calls, **ours}, rounds)
    baseline = seconds.pop("PyTorch")
    ratios = {label: f"{baseline / each:.2f}" for label, each in seconds.items()}
    return {"PyTorch, GFLOP/s": f"{2e-9 * len(x) * weight.numel() / baseline:.0f}", **ratios}


def usual(shapes: list[tuple[int, int, int]], rounds: int) -> Iterator[Row]:
    for shape in shapes:
        (x, weight), ours = operands(*shape), {}
        for name, dtype in DTYPES.items():
            narrow_x, plain = x.to(dtype), weight.to(dtype)
            ours[name] = partial(ops.linear, narrow_x, plain)
            ours[f"{name} packed"] = partial(ops.linear, narrow_x, ops.pack_weight(plain, "none"))
        yield " x ".join(map(str, shape)), compare(x, weight, ours, rounds)


def awkward(shapes: list[tuple[int, int, int]], rounds: int) -> Iterator[Row]:
    for shape, is_transposed in itertools.product(shapes, (False, True)):
        x, weight = operands(*shape)
        weight = weight.T.contiguous().T if is_transposed else weight
        label = " x ".join(map(str, shape)) + ", transposed" * is_transposed
        yield label, compare(x, weight, {"fp32": partial(ops.linear, x, weight)}, rounds)


def model_layer(rows: int, inputs: int, outputs: int, follows: str, rounds: int) -> dict[str, str]:
    """Each call takes the next of many copies of the weight, so that it comes from memory."""
    (x, weight), bias = operands(rows, inputs, outputs), torch.randn(outputs)
    options = {"residual": {"residual": x}, "gelu": {"activation": "gelu"}, "": {}}[follows]
    after = {"residual": x.add, "gelu": F.gelu, "": lambda y: y}[follows]
    copies = math.ceil(UNCACHED_BYTES / weight.nbytes)
    plain = itertools.cycle([weight.clone() for _ in range(copies)])
    packed = itertools.cycle([ops.pack_weight(weight, "int8") for _ in range(4 * copies)])
    calls = {"PyTorch": lambda: after(F.linear(x, next(plain), bias))}
    if torch.backends.mkldnn.is_available():
        calls["oneDNN"] = lambda: onednn(x, next(plain), bias, follows)
    calls["fp32"] = lambda: ops.linear(x, next(plain), bias, **options)
    calls["int8"] = lambda: ops.linear(x, next(packed), bias, **options)
    expected = calls["PyTorch"]()
    for label, call in calls.items():
        torch.testing.assert_close(call(), expected, atol=0.1 if label == "int8" else 1e-4, rtol=0)
    for _ in range(4 * copies):  # The first call with each packed weight describes it.
        calls["int8"]()
    return {label: f"{1e6 * each:.0f}" for label, each in time_all(calls, rounds).items()}


def models(rounds: int) -> Iterator[Row]:
    layers = [(rows, *layer) for layer in MODEL_LAYERS for rows in MODEL_ROWS]
    for *shape, follows in (*layers, (1, 768, 50257, "")):
        label = " x ".join(map(str, shape)) + f", {follows}" * bool(follows)
        yield label, model_layer(*shape, follows, rounds)


def small_calls(rounds: int) -> Iterator[Row]:
    layer, x = torch.nn.Linear(64, 64), torch.randn(1, 64)
    quantised = braze.quantize(torch.nn.Sequential(torch.nn.Linear(64, 64)), "int8")[0]
    pairs = {
        "linear, 1 x 64 x 64": [partial(f, x, *layer.parameters()) for f in (F.linear, ops.linear)],
        "`nn.Linear` of that size, quantised for Braze": [
            partial(f, x) for f in (layer, quantised)
        ],
    }
    for rows, width in ((24, 384), (300, 384), (257, 768)):
        x, affine = torch.randn(rows, width), [torch.randn(width) for _ in range(2)]
        pairs[f"layer_norm, {rows} x {width}"] = [
            partial(F.layer_norm, x, [width], *affine),
            partial(ops.layer_norm, x, *affine),
        ]
    for label, (theirs, ours) in pairs.items():
        ours()
        seconds = time_all({"PyTorch": theirs, "Braze": ours}, rounds)
        yield label, {name: f"{1e6 * each:.1f}" for name, each in seconds.items()}


def show(title: str, subject: str, rows: Iterator[Row]) -> None:
    """Print a table, a row at a time."""
    for number, (label, cells) in enumerate(rows):
        lines = table(title, [subject, *cells], [[label, *cells.values()]]).splitlines()
        print("\n".join(lines[-1:] if number else ["", *lines]), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.linear", description=__doc__)
    parser.add_argument("--rounds", type=positive, default=5, help="default: 5")
    parser.add_argument(
        "--shape",
        type=positive,
        nargs=3,
        action="append",
        metavar=("ROWS", "INPUTS", "OUTPUTS"),
        help="a shape to time instead of the usual and the awkward ones; may be repeated",
    )
    names = ["usual", "awkward", "models", "small"]
    parser.add_argument("--table", choices=names, action="append", help="default: all")
    arguments = parser.parse_args()
    rounds, shapes, subject = arguments.rounds, arguments.shape, "Rows x inputs x outputs"
    tables = {
        "usual": ("Speed over PyTorch's in fp32", subject, usual(shapes or SHAPES, rounds)),
        "awkward": ("The same, awkward shapes", subject, awkward(shapes or AWKWARD_SHAPES, rounds)),
        "models": ("Microseconds, with weights from memory", subject, models(rounds)),
        "small": ("Microseconds of small calls", "Call", small_calls(rounds)),
    }
    torch.manual_seed(0)
    print(f"{describe_machine(['braze', 'torch'])} Rounds: {rounds}, interleaved.")
    with torch.inference_mode():
        for name in arguments.table or names[: 2 if shapes else None]:
            show(*tables[name])


if __name__ == "__main__":
    main()
