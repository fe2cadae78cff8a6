"""Files of weights, mapped into memory."""

import contextlib
import mmap
import re
import sys
import weakref
from pathlib import Path
from typing import BinaryIO

import torch

from braze.runtime.memory import HUGE_PAGE, allocate
from braze.runtime.processor import free_memory

_HUGE_PAGE_POLICY = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_PIECE = 16 * HUGE_PAGE


class FileMapping(mmap.mmap):
    """A file's pages, which other processes share. A write to them would stay in this one."""

    def __new__(cls, file: BinaryIO) -> "FileMapping":
        self = super().__new__(cls, file.fileno(), 0, access=mmap.ACCESS_COPY)
        if sys.platform == "linux":
            with contextlib.suppress(OSError):  # The kernel may be built without them.
                self.madvise(mmap.MADV_HUGEPAGE)
        _mappings.add(self)
        return self

    def tensor(self) -> torch.Tensor:
        """The file's bytes, once all have been read. It is unmapped with the last view of them.

        Weights stream faster from huge pages, so they are copied if only that gives them those,
        and there is memory to spare.
        """
        shared = torch.frombuffer(self, dtype=torch.uint8)
        is_worth_it = _PIECE <= len(self) <= free_memory() // 4
        if sys.platform != "linux" or not is_worth_it or not _lacks_huge_pages(shared):
            return shared
        own = allocate((len(self),), torch.uint8)
        for start in range(0, len(self), _PIECE):
            own[start : start + _PIECE] = shared[start : start + _PIECE]
            self.madvise(mmap.MADV_DONTNEED, start, _PIECE)
        return own


_mappings: weakref.WeakSet[FileMapping] = weakref.WeakSet()


def mapped_bytes() -> int:
    """The size of the files in use as weights. The system counts their pages as free memory."""
    return sum(map(len, _mappings))


def _lacks_huge_pages(mapped: torch.Tensor) -> bool:
    """Whether most of a mapping is in small pages, on a system that gives out huge ones."""
    try:
        policy, areas = _HUGE_PAGE_POLICY.read_text(), Path("/proc/self/smaps").read_bytes()
    except OSError:
        return False
    area = areas.partition(b"\n%x-" % mapped.data_ptr())[2].partition(b"VmFlags")[0]
    huge = 1024 * sum(map(int, re.findall(rb"PmdMapped: *(\d+)", area)))
    return "[never]" not in policy and huge < mapped.nbytes // 2
