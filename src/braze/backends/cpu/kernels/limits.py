"""Kernels that do nothing but read memory or multiply, to measure what the machine can do."""

import time
from collections.abc import Callable
from functools import partial

import torch

from braze.backends.cpu.arguments import Workspace
from braze.backends.cpu.language import Array, Kernel, Lanes, Value, Var, constant, fma
from braze.backends.cpu.language.kernel import CACHE_LINE
from braze.backends.cpu.launch import kernel
from braze.backends.cpu.target import Target, current_target
from braze.runtime.graph import unobserved
from braze.runtime.memory import allocate
from braze.runtime.processor import compute_units, processor

_LINE_WORDS = CACHE_LINE // 4
_READ_PATTERNS = ((1, 16), (4, 0), (4, 8), (8, 0))  # Streams, and lines prefetched ahead.
_PASSES = 4_000_000


def memory_bandwidth() -> float:
    """Bytes per second that all threads read from a buffer far larger than the caches."""
    words = max(8 * processor().l3_bytes, 256 << 20) // 4
    # The odd lines keep the streams from lying a power of two apart.
    buffer = allocate((words // _LINE_WORDS + 8 * 331, _LINE_WORDS), torch.int32).fill_(1)
    sink = Workspace(torch.int32, (1,), per_thread=True)
    # Processors differ in which pattern fills their queues, so the best counts.
    runs = (partial(read_all, buffer, sink, streams=n, ahead=lines) for n, lines in _READ_PATTERNS)
    seconds = min(map(_fastest, runs))
    return buffer.nbytes / seconds


def peak_arithmetic(format: str) -> float:
    """Operations per second of the instructions that multiply this format, on registers alone."""
    target, quantized = current_target(), format != "none"
    ones, passes = torch.ones(target.lanes, dtype=torch.int32), _PASSES * compute_units()
    sink = Workspace(torch.int32, (1, target.lanes), per_thread=True)
    seconds = _fastest(lambda: multiply_only(ones, sink, passes, quantized=quantized))
    products = _chains(target) * target.lanes * (4 if quantized else 1)
    return 2 * products * passes / seconds


def _fastest(run: Callable[[], None]) -> float:
    times = []
    with unobserved():
        for _ in range(3):
            start = time.perf_counter()
            run()
            times.append(time.perf_counter() - start)
    return min(times)


def _chains(target: Target) -> int:
    return target.tile_rows * target.tile_vectors


@kernel
def read_all(k: Kernel, lines: Array, sink: Array, *, streams: int, ahead: int) -> None:
    """Each thread reads its share of `lines`, from `streams` places at once."""
    lines = lines.view(torch.int32, lines.size(0), _LINE_WORDS)
    first, stop = k.share(lines.size(0))
    length = (stop - first) // streams
    total = Var(constant(0, torch.int32, _LINE_WORDS))
    with k.loop(first, first + length) as line:
        for stream in range(streams):
            if ahead:
                lines.prefetch(line + stream * length + ahead)
            total.value += lines[line + stream * length, Lanes(0, _LINE_WORDS)]
    sink[k.thread] = total.value.sum()


@kernel
def multiply_only(k: Kernel, ones: Array, sink: Array, passes: Value, *, quantized: bool) -> None:
    """Keep a tile's worth of independent sums going."""
    i = Lanes(0, k.lanes)
    operand = ones[i] if quantized else ones[i].to(torch.float32) * 1e-9
    sums = [Var(operand + chain) for chain in range(_chains(k.target))]
    with k.parallel(passes):
        for total in sums:
            operand = operand.pinned()  # Or one product would serve every sum.
            if quantized:
                total.value = k.target.dot.step(total.value, operand, operand)
            else:
                total.value = fma(operand, operand, total.value)
    for total in sums:
        sink[k.thread, i] += total.value.view(torch.int32)
