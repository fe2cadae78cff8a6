"""Choices that depend on the processor: measured once, and kept in the kernel cache."""

import logging
import time
from collections.abc import Callable, Sequence

from braze.backends.cpu.compiler import toolchain
from braze.runtime.cache import kernel_cache
from braze.runtime.graph import record, unobserved
from braze.runtime.processor import compute_units, processor

_LAUNCHES = 4
_ROUNDS = 7

_known: dict[tuple[str, int], int] = {}


def tuned(name: str, measure: Callable[[], int]) -> int:
    """The number called `name` for this processor and team, from `measure` the first time."""
    threads = compute_units()
    if (name, threads) not in _known:
        key = f"tuning of {name} for {processor().name} on {threads} threads"
        stored = kernel_cache().get(toolchain() + key)
        if stored is None:
            stored = str(measure()).encode()
            logging.getLogger("braze").debug("%s: %s", key, stored.decode())
            kernel_cache().put(toolchain() + key, stored, "tuning", name)
        _known[name, threads] = int(stored)
    return _known[name, threads]


def fastest(candidates: Sequence[Callable[[], None]]) -> int:
    """Which of these ways to launch kernels takes least time, in interleaved replays."""
    graphs, best = [], [float("inf")] * len(candidates)
    with unobserved():
        for candidate in candidates:
            with record() as graph:
                for _ in range(_LAUNCHES):
                    candidate()
            graphs.append(graph)
        for _ in range(_ROUNDS):
            for index, graph in enumerate(graphs):
                start = time.perf_counter()
                graph.replay()
                best[index] = min(best[index], time.perf_counter() - start)
    return best.index(min(best))
