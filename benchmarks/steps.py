"""What a step of a few tokens costs, and what a busy neighbour does to decode and prefill.

A step's limit is the longer of a step of one token, and its tokens at the prefill rate. Each token
is a sequence of its own, so every row passes through the head, as when drafts are verified.
"""

import argparse
import functools
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from benchmarks.harness import describe_machine, interleave, medians, positive, progress, table
from benchmarks.llm.engines import braze_with
from benchmarks.llm.speed import tokens_per_second
from benchmarks.llm.workloads import WORKLOADS, Workload

TOKENS = (1, 2, 3, 4, 6, 8, 12, 16)
FORMATS = {"int8": 8, "int4": 4}
PREFILL, DECODE = WORKLOADS["prefill"], Workload("Decode", 8, steps=32)

Speed = Callable[[Workload, int], float]


@contextmanager
def busy_neighbour() -> Iterator[None]:
    """Another process, which keeps one core busy."""
    command = [sys.executable, "-c", "print(flush=True)\nwhile True: pass"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as neighbour:
        try:
            neighbour.stdout.readline()
            yield
        finally:
            neighbour.kill()


def step_rows(name: str, speed: Speed, rounds: int) -> list[list[str]]:
    workloads = {n: Workload(f"{n} tokens", 4, steps=8, sequences=n) for n in TOKENS}
    runs = {n: functools.partial(speed, workload) for n, workload in workloads.items()}
    for run in runs.values():  # Compiles, and records each graph.
        run(-1)
    speeds = medians(interleave(runs | {"prefill": functools.partial(speed, PREFILL)}, rounds))
    seconds = {n: n / speeds[n] for n in TOKENS}
    limits = {n: max(seconds[1], n / speeds["prefill"]) for n in TOKENS}
    return [
        [f"{name}, ms", *(f"{seconds[n] * 1e3:.1f}" for n in TOKENS)],
        [f"{name}, over the limit", *(f"{seconds[n] / limits[n]:.2f}" for n in TOKENS)],
    ]


def neighbour_row(name: str, speed: Speed, rounds: int) -> list[str]:
    def beside_neighbour(workload: Workload, round_number: int) -> float:
        with busy_neighbour():
            return speed(workload, rounds + round_number)

    # Not interleaved: a team that has met a neighbour stays small for a moment afterwards.
    idle, busy = (
        medians(
            {each: [run(each, rounds + n) for n in range(rounds)] for each in (DECODE, PREFILL)}
        )
        for run in (speed, beside_neighbour)
    )
    shares = [busy[workload] / idle[workload] for workload in idle]
    return [name, *(f"{share:.2f}" for share in shares)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.steps", description=__doc__)
    parser.add_argument("--model", default="1.7b", help="one of benchmarks.llm's; default: 1.7b")
    parser.add_argument("--format", choices=FORMATS, action="append", help="default: both")
    parser.add_argument("--rounds", type=positive, default=3, help="default: 3")
    arguments = parser.parse_args()
    steps, neighbours = [], []
    for name in arguments.format or FORMATS:
        with braze_with(name, FORMATS[name]).start(arguments.model) as worker:
            speed = functools.partial(tokens_per_second, arguments.model, worker)
            steps += step_rows(name, speed, arguments.rounds)
            progress("\n".join(map(str, steps[-2:])))
            neighbours.append(neighbour_row(name, speed, arguments.rounds))
            progress(str(neighbours[-1]))
    print(f"{describe_machine(['braze', 'torch'])} Rounds: {arguments.rounds}.\n")
    print(table("A step, by its tokens", ["Weights", *map(str, TOKENS)], steps))
    header = ["Weights", DECODE.title, PREFILL.title]
    print(table("Share of the idle speed, while a process keeps one core busy", header, neighbours))


if __name__ == "__main__":
    main()
