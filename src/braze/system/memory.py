"""Mappings, advice about their pages, and limits on them. Advice is taken only by Linux."""

import contextlib
import ctypes
import functools
import mmap
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from braze.system.files import read_text

ANONYMOUS: dict[str, Any] = {}
"""The options of `mmap.mmap(-1, size)` for memory that a forked child does not share."""
if sys.platform != "win32":
    ANONYMOUS["flags"] = mmap.MAP_PRIVATE

HAS_UNNAMED_FILES = sys.platform == "linux"
SHARED_FOLDER = Path("/dev/shm")

_HUGE_PAGE_POLICY = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_MADV_DONTNEED, _MADV_HUGEPAGE, _MADV_NOHUGEPAGE, _MADV_PAGEOUT = 4, 14, 15, 21
_RESIDENT = re.compile(r"^Vm(?:HWM|RSS):\s*(\d+)", re.MULTILINE)
# A line of /proc/self/maps that is private, and has an inode.
_PRIVATE_FILE = re.compile(r"^(\w+)-(\w+) ...p \w+ \S+ [1-9]", re.MULTILINE)
_DEFAULT_STACK = 8 << 20
_MALLOC_ARENA = 64 << 20  # The addresses that glibc reserves for a thread that allocates.


class MappingLimit(NamedTuple):
    """A limit on what is mapped, whether or not it is ever touched. In bytes."""

    total: int
    used: int
    per_thread: int  # What each new thread will take of it.


def advise_huge_pages(address: int, nbytes: int, *, wanted: bool = True) -> None:
    """`address` is that of a page, here and below."""
    _advise(address, nbytes, _MADV_HUGEPAGE if wanted else _MADV_NOHUGEPAGE)


def page_out(address: int, nbytes: int) -> None:
    """Let the system have these pages back. What they hold is kept."""
    _advise(address, nbytes, _MADV_PAGEOUT)


def discard(address: int, nbytes: int) -> None:
    """Let the system have these pages back, and forget what was written to them."""
    _advise(address, nbytes, _MADV_DONTNEED)


def lacks_huge_pages(address: int, nbytes: int) -> bool:
    """Whether most of a file's mapping is in small pages, on a system that gives out huge ones."""
    policy, areas = read_text(_HUGE_PAGE_POLICY), read_text(Path("/proc/self/smaps"))
    area = areas.partition(f"\n{address:x}-")[2].partition("VmFlags")[0]
    huge = 1024 * sum(map(int, re.findall(r"PmdMapped: *(\d+)", area)))
    return bool(policy and areas) and "[never]" not in policy and huge < nbytes // 2


def is_in_private_file(address: int) -> bool | None:
    """Whether it lies in a private mapping of a file. Only Linux can tell."""
    if not (areas := read_text(Path("/proc/self/maps"))):
        return None
    spans = _PRIVATE_FILE.findall(areas)
    return any(int(start, 16) <= address < int(end, 16) for start, end in spans)


def mapping_limits() -> Iterator[MappingLimit]:
    """Those of `ulimit -v` and `ulimit -d` that are set. Only Linux enforces them."""
    if sys.platform != "linux":
        return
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
            yield MappingLimit(limit, used, per_thread)


def peak_resident_bytes() -> int:
    """The most memory that this process has held since its program started.

    gVisor keeps no peak, so there it is what the process holds now.
    """
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    if sys.platform == "linux":  # There `getrusage` would count the parent's peak too.
        return max(map(int, _RESIDENT.findall(read_text(Path("/proc/self/status"))))) << 10
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # macOS counts in bytes.


@contextlib.contextmanager
def unnamed_file(nbytes: int) -> Iterator[str]:
    """A file in memory that goes with its last user, and a path that opens it in the meantime."""
    if sys.platform != "linux":
        raise OSError("only Linux lets a process open another's unnamed file")
    with tempfile.TemporaryFile(dir=SHARED_FOLDER) as file:
        os.posix_fallocate(file.fileno(), 0, nbytes)  # Or a full folder would show as SIGBUS.
        yield f"/proc/{os.getpid()}/fd/{file.fileno()}"


def _advise(address: int, nbytes: int, advice: int) -> None:
    if sys.platform == "linux":  # A kernel that lacks the feature refuses, which does no harm.
        _libc().madvise(ctypes.c_void_p(address), ctypes.c_size_t(nbytes), advice)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
