"""What the host's processor is, and how much of it and its memory this process may use."""

import functools
import os
import platform
import re
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from braze import settings
from braze.errors import warn_once
from braze.runtime import cgroups
from braze.runtime.cgroups import MemoryLimit, read_text

_SYSTEM = Path("/sys/devices/system")
_ARCHITECTURES = {"amd64": "x86_64", "arm64": "aarch64"}
# For a system that does not say. Small, since a tile that is too small costs least.
_ASSUMED_CACHES = {1: 32 << 10, 2: 512 << 10, 3: 4 << 20}
_MACOS_CACHES = {1: "l1dcachesize", 2: "l2cachesize", 3: "l3cachesize"}
_ARM_FEATURES = {
    "dotprod": ("asimddp", "hw.optional.arm.FEAT_DotProd"),
    "i8mm": ("i8mm", "hw.optional.arm.FEAT_I8MM"),
    "bf16": ("bf16", "hw.optional.arm.FEAT_BF16"),
}
_DEFAULT_STACK = 8 << 20
_MALLOC_ARENA = 64 << 20  # The addresses that glibc reserves for a thread that allocates.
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
    machine = platform.machine().lower()
    logical = os.cpu_count() or 1
    caches = _ASSUMED_CACHES | _caches()
    return Processor(
        name=_name(),
        architecture=_ARCHITECTURES.get(machine, machine),
        features=_features(),
        physical_cores=psutil.cpu_count(logical=False) or logical,
        logical_cores=logical,
        l1_bytes=caches[1],
        l2_bytes=caches[2],
        l3_bytes=caches[3],
        numa_nodes=len(list(_SYSTEM.glob("node/node[0-9]*"))) or 1,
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
    """Return the physical cores within the affinity and quota, whatever PyTorch is set to use."""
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
    if sys.platform == "linux":
        # `ulimit -v` and `ulimit -d` count what is mapped, whether or not it is ever touched.
        process = psutil.Process()
        mapped = process.memory_info()
        stack, _ = process.rlimit(psutil.RLIMIT_STACK)
        stack = _DEFAULT_STACK if stack == psutil.RLIM_INFINITY else stack
        for kind, used, per_thread in (
            (psutil.RLIMIT_AS, mapped.vms, stack + _MALLOC_ARENA),
            (psutil.RLIMIT_DATA, mapped.data, stack),
        ):
            limit, _ = process.rlimit(kind)
            if limit != psutil.RLIM_INFINITY:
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
            cpus, quota = _allowed_cpus(), cgroups.cpu_quota()
            # Round down: one throttled thread holds all the others at the next barrier.
            self.threads = len(cpus) if quota is None else max(min(len(cpus), int(quota)), 1)
            self.cores = min(_physical_cores(cpus), self.threads)
            self.expires = now + _REFRESH_SECONDS
        return self


_cpu_limits = _CpuLimits()
if hasattr(os, "register_at_fork"):  # A worker often narrows its affinity as it starts.
    os.register_at_fork(after_in_child=forget_cpu_limits)


def _allowed_cpus() -> frozenset[int]:
    if hasattr(os, "sched_getaffinity"):
        return frozenset(os.sched_getaffinity(0))
    return frozenset(range(os.cpu_count() or 1))


@functools.cache
def _physical_cores(cpus: frozenset[int]) -> int:
    """The hardware threads of a core share its vector units, so they count once."""
    cores = {read_text(_SYSTEM / f"cpu/cpu{cpu}/topology/thread_siblings_list") for cpu in cpus}
    if "" not in cores:
        return len(cores)
    # Apple's efficiency cores would hold the performance cores back.
    physical = int(_sysctl("hw.perflevel0.physicalcpu") or 0) or psutil.cpu_count(logical=False)
    return physical or len(cpus)


def _name() -> str:
    listed = re.search(r"^model name\s*: (.+)$", read_text(Path("/proc/cpuinfo")), re.MULTILINE)
    if listed:
        return listed[1]
    return _sysctl("machdep.cpu.brand_string") or platform.processor() or platform.machine()


def _features() -> frozenset[str]:
    import llvmlite.binding as llvm  # Slow to load, and not every caller needs it.

    try:
        features = {name for name, present in llvm.get_host_cpu_features().items() if present}
    except RuntimeError:  # LLVM cannot list them on every system.
        features = set()
    # On Arm, LLVM does not report these, so the system is asked.
    listed = re.search(r"^Features\s*:(.*)", read_text(Path("/proc/cpuinfo")), re.MULTILINE)
    for name, (on_linux, on_macos) in _ARM_FEATURES.items():
        if (listed and on_linux in listed[1].split()) or _sysctl(on_macos) == "1":
            features |= {"neon", name}
    return frozenset(features)


def _caches() -> dict[int, int]:
    sizes = {}
    for level, name in _MACOS_CACHES.items():
        sizes[level] = int(_sysctl(f"hw.perflevel0.{name}") or _sysctl(f"hw.{name}") or 0)
    for cache in _SYSTEM.glob(f"cpu/cpu{min(_allowed_cpus())}/cache/index*"):
        kibibytes, depth = read_text(cache / "size").removesuffix("K"), read_text(cache / "level")
        if kibibytes.isdigit() and depth.isdigit() and read_text(cache / "type") != "Instruction":
            sizes[int(depth)] = int(kibibytes) << 10
    return {level: size for level, size in sizes.items() if size}


def _sysctl(name: str) -> str:
    """Return one of macOS's figures, or nothing if it has no such figure or this is not macOS."""
    if sys.platform == "darwin":
        command = ["/usr/sbin/sysctl", "-n", name]
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
    return ""
