"""What code costs the first time that it runs, in a new process with empty caches."""

import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

import braze
from benchmarks import fusion_chains
from benchmarks.fusion import measure
from benchmarks.fusion.chains import chain_arguments

# It takes what to wrap its function in, and gives its results.
Program = Callable[[Callable[..., Any]], list[torch.Tensor]]
# None of these spreads values apart, so that rounding errors do not grow along a chain.
LINKS: list[Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = [
    *(torch.add, torch.sub, torch.mul, torch.maximum, torch.minimum),
    lambda x, _: x.tanh(),
    lambda x, _: x.sigmoid(),
    lambda x, _: x.sin(),
    lambda x, _: x.relu(),
    lambda x, _: x.abs(),
    lambda x, _: -x,
    lambda x, _: x * 0.9,
    lambda x, _: x + 0.25,
]


def widths() -> Program:
    operands = [(torch.randn(256, x), torch.randn(x, x)) for x in range(256, 356)]

    def layer(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return functional.linear(x, weight).relu()

    return lambda wrap: list(itertools.starmap(wrap(layer), operands))


def random_chain() -> Program:
    draw, inputs = random.Random(0), torch.rand(4, 1024, 1024).unbind()
    links = [(draw.choice(LINKS), draw.choice(inputs)) for _ in range(1000)]

    def chain(x: torch.Tensor) -> torch.Tensor:
        for link, other in links:
            x = link(x, other)
        return x

    return lambda wrap: [wrap(chain)(inputs[0])]


PROGRAMS = {"100 widths of linear and relu": widths, "1,000 random operations": random_chain}


@torch.inference_mode()
def time_program(name: str) -> list[str]:
    torch.manual_seed(0)
    program = PROGRAMS[name]()
    cells = []
    for _ in range(2):
        seconds, results = measure.timed(program, lambda function: function)
        cells.append(f"{seconds:.2f}")
    expected = [each.numpy() for each in results]
    for _ in range(2):
        before = braze.runtime.compile_count()
        seconds, results = measure.timed(program, braze.fuse)
        error = measure.largest_error([each.numpy() for each in results], expected)
        if not error < measure.FP32_TOLERANCE:
            raise RuntimeError(f"{name}: fusion's answer is off by {error:.0e}.")
        cells += [f"{seconds:.2f}", str(braze.runtime.compile_count() - before)]
    with braze.fuse() as report:
        results = program(lambda function: function)
    return [*cells, str(report.fused_ops)]


@torch.inference_mode()
def time_chain(name: str, fuser: str) -> float:
    """Seconds to wrap a chain and call it, which includes importing all but `torch` and `braze`."""
    chain, arguments = getattr(fusion_chains, name), chain_arguments(name)
    return measure.timed(
        lambda: (braze.fuse if fuser == "braze" else torch.compile)(chain)(*arguments)
    )[0]


def in_new_process(function: Callable[..., Any], *arguments: str) -> Any:
    with tempfile.TemporaryDirectory() as empty:
        # Inductor keeps its precompiled headers in the temporary folder.
        folders = dict.fromkeys(("BRAZE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"), empty)
        command = [sys.executable, "-m", __name__, function.__name__, *arguments]
        return json.loads(subprocess.check_output(command, env=os.environ | folders))


def report_programs() -> None:
    header = ["Program", "Eager", "Eager again", "Fused", "Compiles", "Fused again", "Compiles"]
    measure.print_header("Seconds on empty caches", [*header, "Operations fused the third time"])
    for name in PROGRAMS:
        measure.print_row(name, *in_new_process(time_program, name))


def report_chains(names: list[str]) -> None:
    header = ["Chain", "torch.compile", "Braze", "Ratio"]
    measure.print_header("Seconds for the first call, on empty caches", header)
    for name in names:
        ours, theirs = (in_new_process(time_chain, name, x) for x in ("braze", "inductor"))
        measure.print_row(name, f"{theirs:.1f}", f"{ours:.2f}", f"{theirs / ours:.0f}")


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
