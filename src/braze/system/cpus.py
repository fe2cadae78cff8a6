"""The processor, as the system describes it. A CPU is a hardware thread, known by its number."""

import ctypes
import functools
import os
import re
import struct
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

import psutil

from braze.system.files import read_text

Core = frozenset[int]
"""The CPUs of one physical core."""

_DEVICES = Path("/sys/devices")
# Cores of one kind differ a little in Linux's `cpu_capacity`, by their highest clock.
_SAME_KIND, _SLOWER_KIND = 1.1, 2 / 3
_AT_HWCAP, _AT_HWCAP2 = 16, 26
# By LLVM's name: the word and bit of Linux's auxiliary vector, and macOS's name.
_ARM_FEATURES = {
    "dotprod": (_AT_HWCAP, 20, "FEAT_DotProd"),
    "i8mm": (_AT_HWCAP2, 13, "FEAT_I8MM"),
    "bf16": (_AT_HWCAP2, 14, "FEAT_BF16"),
}
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18
_MACOS_CACHES = {1: "l1dcachesize", 2: "l2cachesize", 3: "l3cachesize"}
# Windows's SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX.
_RELATION_CORE, _RELATION_CACHE = 0, 2
_RECORD = struct.Struct("<II")  # Relationship, Size
_CORE_RECORD = struct.Struct("<9xB22xQH")  # EfficiencyClass, and the first Mask and Group
_CACHE_RECORD = struct.Struct("<8xB3xII")  # Level, CacheSize, Type
_INSTRUCTION_CACHE, _GROUP_SIZE = 1, 64


def allowed() -> frozenset[int]:
    """The CPUs that this thread may run on."""
    if sys.platform == "linux":
        return frozenset(os.sched_getaffinity(0))
    if sys.platform == "win32":
        every = frozenset().union(*_windows_cores())
        # An affinity mask covers only one group of CPUs, and threads may run in all.
        return every if max(every) >= _GROUP_SIZE else frozenset(psutil.Process().cpu_affinity())
    return frozenset(range(os.cpu_count() or 1))


def bind(cpus: frozenset[int]) -> None:
    """Keep this thread, and those that it starts, on `cpus`. Only Linux can."""
    if sys.platform == "linux":
        os.sched_setaffinity(0, cpus)


def performance_cores(cpus: frozenset[int]) -> list[Core]:
    """`cpus` by core, less efficiency cores if there are others: those would hold a team back."""
    if sys.platform == "win32":
        classes = {core & cpus: kind for core, kind in _windows_cores().items() if core & cpus}
        slow = {core for core, kind in classes.items() if kind == min(classes.values())}
        return sorted(classes.keys() - slow or slow, key=min)
    if sys.platform == "linux":
        siblings = [_linux_cpus(f"system/cpu/cpu{n}/topology/thread_siblings_list") for n in cpus]
        if all(siblings):
            cores, efficient = {cpus & each for each in siblings}, _linux_efficiency_cpus(cpus)
            return sorted([core for core in cores if not core & efficient] or cores, key=min)
    # Only a count is known, so any CPUs stand for the cores.
    count = int(_sysctl("hw.perflevel0.physicalcpu") or 0) or psutil.cpu_count(logical=False)
    spans = min(count or len(cpus), len(cpus))
    return [frozenset(sorted(cpus)[first::spans]) for first in range(spans)]


def numa_nodes() -> dict[int, list[int]]:
    """The CPUs of each node. Only Linux is asked."""
    names = (each.name for each in _DEVICES.glob("system/node/node[0-9]*"))
    nodes = {int(name[4:]): sorted(_linux_cpus(f"system/node/{name}/cpulist")) for name in names}
    return dict(sorted(nodes.items()))


def model_name() -> str:
    """Empty on Linux on Arm, which gives none."""
    if sys.platform == "win32":
        import winreg

        place = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
        with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, place) as key:
            return str(winreg.QueryValueEx(key, "ProcessorNameString")[0]).strip()
    listed = re.search(r"^model name\s*: (.+)$", read_text(Path("/proc/cpuinfo")), re.MULTILINE)
    return listed[1] if listed else _sysctl("machdep.cpu.brand_string")


def cache_sizes() -> dict[int, int]:
    """The bytes of one data cache, for each level that the system tells of."""
    sizes: dict[int, int] = {}
    if sys.platform == "win32":
        for record in _windows_records(_RELATION_CACHE):
            level, size, kind = _CACHE_RECORD.unpack_from(record)
            if kind != _INSTRUCTION_CACHE:
                sizes.setdefault(level, size)
    elif sys.platform == "darwin":
        for level, name in _MACOS_CACHES.items():
            sizes[level] = int(_sysctl(f"hw.perflevel0.{name}") or _sysctl(f"hw.{name}") or 0)
    else:
        first = min(performance_cores(allowed())[0])
        for cache in _DEVICES.glob(f"system/cpu/cpu{first}/cache/index*"):
            size, depth, use = (read_text(cache / name) for name in ("size", "level", "type"))
            if size.removesuffix("K").isdigit() and depth.isdigit() and use != "Instruction":
                sizes[int(depth)] = int(size.removesuffix("K")) << 10
    return {level: size for level, size in sizes.items() if size}


def arm_features() -> set[str]:
    """The extensions of an Arm processor that kernels use. LLVM does not report them all."""
    return {
        name
        for name, (word, bit, on_macos) in _ARM_FEATURES.items()
        if _auxiliary_word(word) >> bit & 1 or _sysctl(f"hw.optional.arm.{on_macos}") == "1"
    }


@functools.cache
def request_amx() -> bool:
    """Linux kills a process that uses AMX without asking. Threads and forks share the answer."""
    if sys.platform != "linux":
        return sys.platform == "win32"
    arguments = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    return bool(ctypes.CDLL(None).syscall(*arguments) == 0)


def _linux_cpus(name: str) -> frozenset[int]:
    """Read a list such as 0-3,8."""
    listed = filter(None, read_text(_DEVICES / name).split(","))
    spans = [[int(end) for end in span.split("-")] for span in listed]
    return frozenset(cpu for span in spans for cpu in range(span[0], span[-1] + 1))


def _linux_efficiency_cpus(cpus: frozenset[int]) -> frozenset[int]:
    """Intel's have lists of their own. Arm's are the slowest kind, if that is far slower."""
    if atoms := _linux_cpus("cpu_atom/cpus") | _linux_cpus("cpu_lowpower/cpus"):
        return atoms
    capacities = {
        cpu: int(read_text(_DEVICES / f"system/cpu/cpu{cpu}/cpu_capacity") or 0) for cpu in cpus
    }
    limit = min(_SAME_KIND * min(capacities.values()), _SLOWER_KIND * max(capacities.values()))
    return frozenset(cpu for cpu, capacity in capacities.items() if capacity < limit)


def _auxiliary_word(kind: int) -> int:
    """Linux's. Unlike /proc/cpuinfo, it is right under an emulator too."""
    if sys.platform != "linux":
        return 0
    getauxval = ctypes.CDLL(None).getauxval
    getauxval.argtypes, getauxval.restype = [ctypes.c_ulong], ctypes.c_ulong
    return int(getauxval(kind))


def _sysctl(name: str) -> str:
    """Return one of macOS's figures, or nothing if it has no such figure or this is not macOS."""
    if sys.platform != "darwin":
        return ""
    command = ["/usr/sbin/sysctl", "-n", name]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", check=False)
    return done.stdout.strip()


@functools.cache
def _windows_cores() -> Mapping[Core, int]:
    """Each core's efficiency class, which is higher for a faster one."""
    cores = {}
    for record in _windows_records(_RELATION_CORE):
        kind, mask, group = _CORE_RECORD.unpack_from(record)
        bits = (bit for bit in range(_GROUP_SIZE) if mask >> bit & 1)
        cores[frozenset(group * _GROUP_SIZE + bit for bit in bits)] = kind
    return cores


def _windows_records(relation: int) -> Iterator[bytes]:
    records, start = _logical_processor_information(relation), 0
    while start < len(records):
        _, size = _RECORD.unpack_from(records, start)
        yield records[start : start + size]
        start += size


def _logical_processor_information(relation: int) -> bytes:
    ask, size = ctypes.CDLL("kernel32").GetLogicalProcessorInformationEx, ctypes.c_uint32(0)
    ask(relation, None, ctypes.byref(size))  # It fails, and says how much room it needs.
    records = ctypes.create_string_buffer(size.value)
    if not ask(relation, records, ctypes.byref(size)):
        raise OSError("Windows does not describe its processors")
    return records.raw[: size.value]
