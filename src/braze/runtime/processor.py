"""What the host's processor is, and how much of it and its memory this process may use."""

import functools
import os
import platform
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil

from braze import settings
from braze.errors import warn_once
from braze.runtime import cgroups
from braze.runtime.cgroups import read_text

_SYSTEM = Path("/sys/devices/system")
_ARCHITECTURES = {"amd64": "x86_64", "arm64": "aarch64"}
# For a system that does not say. Small, since a tile that is too small costs least.
_ASSUMED_CACHES = {1: 32 << 10, 2: 512 << 10, 3: 4 << 20}
_MACOS_CACHES = {1: "l1dcachesize", 2: "l2cachesize", 3: "l3cachesize"}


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
    """Return how many threads a kernel runs on. Cheap enough to call for every launch."""
    wanted = settings.current().compute_units
    if wanted is None:
        return _default_threads()
    limit = _thread_limit()
    if wanted > limit:
        warn_once(
            f"{wanted} compute units were asked for, but this process's cores, affinity and "
            f"CPU quota allow {limit}; using {limit}."
        )
        return limit
    return wanted


def total_memory() -> int:
    """Return the bytes of memory that this process could ever have."""
    limits = [limit.total for limit in cgroups.memory_limits()]
    return min([int(psutil.virtual_memory().total), *limits])


def free_memory() -> int:
    """Return the bytes of memory that this process could take now, without swapping."""
    limits = [limit.free for limit in cgroups.memory_limits()]
    return min([int(psutil.virtual_memory().available), *limits])


def _allowed_cpus() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


@functools.cache
def _thread_limit() -> int:
    cpus, quota = len(_allowed_cpus()), cgroups.cpu_quota()
    # Round down: one throttled thread holds all the others at the next barrier.
    return cpus if quota is None else max(min(cpus, int(quota)), 1)


@functools.cache
def _default_threads() -> int:
    """One per physical core: the threads of a core share its vector units."""
    cores = {
        read_text(_SYSTEM / f"cpu/cpu{cpu}/topology/thread_siblings_list")
        for cpu in _allowed_cpus()
    }
    if "" not in cores:
        return min(len(cores), _thread_limit())
    # Apple's efficiency cores would hold the performance cores back.
    physical = int(_sysctl("hw.perflevel0.physicalcpu") or 0) or psutil.cpu_count(logical=False)
    return min(physical or _thread_limit(), _thread_limit())


def _forget_limits() -> None:
    _thread_limit.cache_clear()
    _default_threads.cache_clear()


if hasattr(os, "register_at_fork"):  # A worker often narrows its affinity as it starts.
    os.register_at_fork(after_in_child=_forget_limits)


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
    # On Arm, LLVM does not report the dot product, so the system is asked.
    on_linux = re.search(
        r"^Features\s*:.* asimddp\b", read_text(Path("/proc/cpuinfo")), re.MULTILINE
    )
    if on_linux or _sysctl("hw.optional.arm.FEAT_DotProd") == "1":
        features |= {"neon", "dotprod"}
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
