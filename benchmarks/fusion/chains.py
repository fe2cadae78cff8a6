"""Hand-written chains of elementwise operations and reductions, each of which is one kernel."""

import functools
import statistics
from collections.abc import Callable

import torch

import braze
from benchmarks import fusion_chains
from benchmarks.fusion.measure import timed
from benchmarks.harness import interleave, medians, table

CHAINS = ("gelu", "rms_norm", "softmax", "rotary")


def chain_arguments(name: str, rows: int = 4096, width: int = 1024) -> tuple[torch.Tensor, ...]:
    x, angles = torch.randn(rows, width), torch.randn(rows, width)
    return {
        "gelu": (x,),
        "rms_norm": (x, angles, torch.randn(width)),
        "softmax": (x, angles > 1),
        "rotary": (x, angles.cos(), angles.sin()),
    }[name]


def compare(calls: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Median milliseconds, after a call of each that is not timed."""
    for call in calls.values():
        call()
    runs = {label: lambda _, call=call: timed(call)[0] for label, call in calls.items()}
    return {label: 1e3 * each for label, each in medians(interleave(runs, rounds)).items()}


def speed(names: list[str], rounds: int) -> str:
    from torch._inductor import config

    config.compile_threads = 1  # Or its pool's threads stay, and fusion guards against them.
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
