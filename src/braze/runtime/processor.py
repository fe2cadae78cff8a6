"""What the host's processor is, and how much of it and its memory this process may use."""

import functools
import os
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

import psutil
import torch

from braze import settings
from braze.errors import warn_once
from braze.system import cgroups, cpus
from braze.system.cgroups import MemoryLimit
from braze.system.memory import mapping_limits
from braze.system.processes import at_fork

# For a system that does not say. Small, since a tile that is too small costs least.
_ASSUMED_CACHES = {1: 32 << 10, 2: 512 << 10, 3: 4 << 20}
_COMPILER_BYTES = 128 << 20
_REFRESH_SECONDS = 0.5  # Affinity and quota can change under a running process.


@dataclass(frozen=True)
class Processor:
    """The host's processor. Cache sizes are those of one data cache at each level."""

    name: str
    architecture: str  # As LLVM spells it: x86_64, aarch64.
    features: frozenset[str]  # As LLVM spells them: avx2, avx512vnni, dotprod.
    physical_cores: int
    logical_cores: int
    l1_bytes: int
    l2_bytes: int
    l3_bytes: int
    numa_nodes: int


@functools.cache
def processor() -> Processor:
    """Probe the processor, once."""
    import llvmlite.binding as llvm  # Slow to load, and not every caller needs it.

    # Not `platform.machine()`: that is the hardware's, where Windows on Arm emulates x86.
    architecture = llvm.get_process_triple().partition("-")[0].replace("arm64", "aarch64")
    try:
        features = {name for name, present in llvm.get_host_cpu_features().items() if present}
    except RuntimeError:  # LLVM cannot list them on every system.
        features = set()
    if architecture == "aarch64":
        features |= {"neon", *cpus.arm_features()}
    logical = os.cpu_count() or 1
    caches = _ASSUMED_CACHES | cpus.cache_sizes()
    return Processor(
        name=cpus.model_name() or llvm.get_host_cpu_name(),
        architecture=architecture,
        features=frozenset(features),
        physical_cores=psutil.cpu_count(logical=False) or logical,
        logical_cores=logical,
        l1_bytes=caches[1],
        l2_bytes=caches[2],
        l3_bytes=caches[3],
        numa_nodes=len(cpus.numa_nodes()) or 1,
    )


def compute_units() -> int:
    """Return how many threads to plan a kernel for. Cheap enough to call for every launch.

    The answer can change between two calls, so it must not size memory that threads index.
    """
    return threads_for(settings.current().compute_units)


def threads_for(setting: int | None) -> int:
    """Return the threads that a value of the compute_units setting stands for just now."""
    limits = _cpu_limits.current()
    if setting is None:
        return min(limits.cores, torch.get_num_threads())
    if setting > limits.threads:
        warn_once(
            f"{setting} compute units were asked for, but this process's cores, affinity and "
            f"CPU quota allow {limits.threads}; using {limits.threads}."
        )
        return limits.threads
    return setting


def usable_cores() -> int:
    """Return the performance cores within the affinity and quota, whatever PyTorch is to use."""
    return _cpu_limits.current().cores


def forget_cpu_limits() -> None:
    """Read this thread's affinity and quota again at their next use."""
    _cpu_limits.expires = 0.0


def total_memory() -> int:
    """Return the bytes of memory that this process could ever have."""
    return min(limit.total for limit in _memory_limits())


def free_memory() -> int:
    """Return the bytes that this process could take now, within its limits and without swapping."""
    return min(limit.free for limit in _memory_limits())


def _memory_limits() -> Iterator[MemoryLimit]:
    host = psutil.virtual_memory()
    yield MemoryLimit(host.total, host.available)
    yield from cgroups.memory_limits()
    for limit, used, per_thread in mapping_limits():
        # Threads and the compiler map memory later, and abort the process if they cannot.
        # Kernels have a thread on each core, and so has the tokenizer.
        left = max(limit - used, 0)
        headroom = _COMPILER_BYTES + 2 * usable_cores() * per_thread
        yield MemoryLimit(limit, left - min(headroom, left // 2))


class _CpuLimits(threading.local):
    """What the affinity and the CPU quota allow. Each thread has an affinity of its own."""

    threads = cores = 1
    expires = 0.0

    def current(self) -> "_CpuLimits":
        if (now := time.monotonic()) >= self.expires:
            allowed, quota = cpus.allowed(), cgroups.cpu_quota()
            # Round down: one throttled thread holds all the others at the next barrier.
            self.threads = len(allowed) if quota is None else max(min(len(allowed), int(quota)), 1)
            self.cores = min(_core_count(allowed), self.threads)
            self.expires = now + _REFRESH_SECONDS
        return self


_cpu_limits = _CpuLimits()
at_fork(after_in_child=forget_cpu_limits)  # A worker often narrows its affinity as it starts.


@functools.cache
def _core_count(allowed: frozenset[int]) -> int:
    """The hardware threads of a core share its vector units, so they count once."""
    return len(cpus.performance_cores(allowed))
