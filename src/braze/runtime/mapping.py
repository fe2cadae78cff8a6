"""Files of weights, mapped into memory."""

import ctypes
import mmap
import weakref
from typing import BinaryIO

import torch

from braze.runtime.memory import HUGE_PAGE, allocate
from braze.runtime.processor import free_memory
from braze.system.memory import advise_huge_pages, discard, lacks_huge_pages

_PIECE = 16 * HUGE_PAGE


class FileMapping(mmap.mmap):
    """A file's pages, which other processes share. A write to them would stay in this one."""

    def __new__(cls, file: BinaryIO) -> "FileMapping":
        self = super().__new__(cls, file.fileno(), 0, access=mmap.ACCESS_COPY)
        advise_huge_pages(ctypes.addressof(ctypes.c_char.from_buffer(self)), len(self))
        _mappings.add(self)
        return self

    def tensor(self) -> torch.Tensor:
        """The file's bytes, once all have been read. It is unmapped with the last view of them.

        Weights stream faster from huge pages, so they are copied if only that gives them those,
        and there is memory to spare.
        """
        shared = torch.frombuffer(self, dtype=torch.uint8)
        is_worth_it = _PIECE <= len(self) <= free_memory() // 4
        if not is_worth_it or not lacks_huge_pages(shared.data_ptr(), len(self)):
            return shared
        own = allocate((len(self),), torch.uint8)
        for start in range(0, len(self), _PIECE):
            piece = shared[start : start + _PIECE]
            own[start : start + _PIECE] = piece
            discard(piece.data_ptr(), piece.nbytes)
        return own


_mappings: weakref.WeakSet[FileMapping] = weakref.WeakSet()


def mapped_bytes() -> int:
    """The size of the files in use as weights. The system counts their pages as free memory."""
    return sum(map(len, _mappings))
