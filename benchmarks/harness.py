"""What every benchmark shares: interleaved rounds, medians, and Markdown tables."""

import os
import platform
import statistics
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import TypeVar

import psutil

Name = TypeVar("Name")


def interleave(runs: Mapping[Name, Callable[[int], float]], rounds: int) -> dict[Name, list[float]]:
    """Call every run once a round, with the round's number, and collect what each returns.

    A machine's speed drifts, so only figures from the same rounds can be compared. The order
    rotates, so that no run is always the first.
    """
    names = list(runs)
    samples: dict[Name, list[float]] = {name: [] for name in names}
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            samples[name].append(runs[name](number))
    return samples


def medians(samples: Mapping[str, Sequence[float]]) -> dict[str, float]:
    return {name: statistics.median(values) for name, values in samples.items()}


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A Markdown table under a heading, with labels in the first column and figures after."""
    rule = ["---"] + ["---:"] * (len(header) - 1)
    lines = ["| " + " | ".join(row) + " |" for row in [header, rule, *rows]]
    return "\n".join([f"### {title}", "", *lines, ""])


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def cores() -> int:
    """The physical cores that this process may use."""
    physical = psutil.cpu_count(logical=False) or 1
    if hasattr(os, "sched_getaffinity"):
        return min(physical, len(os.sched_getaffinity(0)))
    return physical


def processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    fields = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    if "model name" not in fields:
        return platform.processor() or platform.machine()
    # Virtual machines often hide the model's name, but not its numbers.
    return (
        f"{fields['model name']} (family {fields.get('cpu family')}, model {fields.get('model')})"
    )


def version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "(not installed)"


def describe_machine(packages: Iterable[str]) -> str:
    versions = ", ".join(f"{package} {version(package)}" for package in packages)
    return f"{processor()}, {cores()} cores. Python {platform.python_version()}, {versions}."


def positive(text: str) -> int:
    """A type for argparse."""
    if int(text) < 1:
        raise ValueError(text)
    return int(text)
