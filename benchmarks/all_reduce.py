"""Braze's all-reduce against gloo's, on float32 tensors in the ranks of one host.

Run `python -m benchmarks.all_reduce`.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

import braze.distributed
from benchmarks import harness

SIZES = {"2 KB": (2 << 10, 200), "64 KB": (64 << 10, 100), "4 MB": (4 << 20, 20)}  # bytes, calls


def seconds_each(all_reduce: Callable, tensor: torch.Tensor, calls: int, _round: int) -> float:
    dist.barrier()
    all_reduce(tensor)  # Lines the ranks up.
    start = time.perf_counter()
    for _ in range(calls):
        all_reduce(tensor)
    return (time.perf_counter() - start) / calls


def measure(rank: int, ranks: int, rounds: int, store: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=ranks)
    engines = {"gloo": dist.all_reduce, "braze": braze.distributed.all_reduce}
    rows = []
    for label, (nbytes, calls) in SIZES.items():
        parts = torch.randn(ranks, nbytes // 4, generator=torch.Generator().manual_seed(0))
        for all_reduce in engines.values():
            all_reduce(tensor := parts[rank].clone())
            assert tensor.allclose(parts.sum(0), atol=1e-5)
        tensor = torch.zeros(nbytes // 4)  # Anything else would overflow.
        runs = {name: partial(seconds_each, each, tensor, calls) for name, each in engines.items()}
        gloo, ours = harness.medians(harness.interleave(runs, rounds)).values()
        rows.append([label, f"{gloo * 1e6:,.0f}", f"{ours * 1e6:,.1f}", f"{gloo / ours:.1f}"])
    if rank == 0:
        header = ["Size", "gloo, µs", "Braze, µs", "Times as fast"]
        print(harness.table(f"All-reduce, {ranks} ranks, medians of {rounds} rounds", header, rows))
        print(harness.describe_machine(["torch"]))
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=harness.positive, default=2)
    parser.add_argument("--rounds", type=harness.positive, default=9)
    options = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        arguments = options.ranks, options.rounds, f"{folder}/store"
        torch.multiprocessing.spawn(measure, arguments, options.ranks)


if __name__ == "__main__":
    main()
