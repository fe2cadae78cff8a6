"""Aligned buffers, on huge pages where the system has them."""

import ctypes
import math
import mmap
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral

import torch

from braze.errors import ArgumentError, ArgumentTypeError, BrazeError, OutOfMemoryError
from braze.runtime.arithmetic import round_up
from braze.runtime.processor import processor
from braze.system.memory import ANONYMOUS, advise_huge_pages
from braze.system.processes import at_fork

ALIGNMENT = 64
HUGE_PAGE = 2 << 20
# Each chunk wastes the end of one huge page, and lives as long as any piece of it.
_CHUNK = 32 * HUGE_PAGE


def allocate(
    shape: Sequence[int], dtype: torch.dtype, device: str | torch.device = "cpu"
) -> torch.Tensor:
    """Return an aligned, uninitialised tensor. On the CPU, what is never written costs nothing."""
    nbytes = size_in_bytes(shape, dtype)
    if nbytes >= HUGE_PAGE and torch.device(device).type == "cpu":
        return _Mapping(nbytes).tensor(0, nbytes, dtype).view(tuple(shape))
    try:
        return torch.empty(tuple(shape), dtype=dtype, device=device)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise OutOfMemoryError(f"Cannot allocate {nbytes:,} bytes on {device}.") from error


def is_out_of_memory(error: BaseException) -> bool:
    """Whether a device was full. Drivers, BLAS, Triton and the CPU say so only in words."""
    if isinstance(error, BrazeError):
        return error.__cause__ is not None and is_out_of_memory(error.__cause__)
    if isinstance(error, torch.OutOfMemoryError):
        return True
    words = "out of memory", "_ALLOC_FAILED", "DefaultCPUAllocator"
    return isinstance(error, RuntimeError) and any(each in str(error) for each in words)


@contextmanager
def if_out_of_memory(advice: str) -> Iterator[None]:
    """Raise `OutOfMemoryError` with this message, however the block's device says it is full."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise OutOfMemoryError(advice) from error


def allocate_resident(nbytes: int) -> torch.Tensor:
    """Return page-aligned CPU bytes that will all be used for a long time, such as weights.

    Successive pieces lie side by side, so that small ones share huge pages.
    """
    if nbytes > 0 and processor().numa_nodes > 1:
        # A huge page goes whole to the node that touches it first, and would span threads' slices.
        return _Mapping(nbytes, huge=False).tensor(0, nbytes, torch.uint8)
    if not 0 < nbytes < _CHUNK:
        return allocate((nbytes,), torch.uint8)
    return _chunks.carve(nbytes)


def prefer_huge_pages(tensor: torch.Tensor) -> torch.Tensor:
    """Ask for huge pages under a fresh tensor: faulting in small ones can outlast its kernel."""
    if tensor.nbytes >= 2 * HUGE_PAGE and tensor.is_cpu:
        start = round_up(tensor.data_ptr(), mmap.PAGESIZE)
        length = (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
        advise_huge_pages(start, length)
    return tensor


class Arena:
    """One buffer from which a step takes its tensors, to give them all back at once."""

    def __init__(self, nbytes: int, device: str | torch.device = "cpu") -> None:
        self._buffer = allocate((nbytes,), torch.uint8, device)
        self._used = 0

    def take(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Return an aligned, uninitialised tensor, which is valid until `reset`."""
        nbytes, capacity = size_in_bytes(shape, dtype), self._buffer.numel()
        if nbytes == 0:
            return allocate(shape, dtype, self._buffer.device)
        start = round_up(self._used, ALIGNMENT)
        if start + nbytes > capacity:
            raise OutOfMemoryError(
                f"The arena is full: {tuple(shape)} of {dtype} needs {nbytes:,} bytes, "
                f"and {max(capacity - start, 0):,} of {capacity:,} are left."
            )
        self._used = start + nbytes
        return self._buffer[start : self._used].view(dtype).view(tuple(shape))

    def reset(self) -> None:
        """Start again. The same sequence of `take` calls then gives the same addresses."""
        self._used = 0


class _Mapping(mmap.mmap):
    """Private anonymous memory that starts on a huge page, and is unmapped with its last tensor."""

    _start: int

    def __new__(cls, nbytes: int, *, huge: bool = True) -> "_Mapping":
        try:
            self = super().__new__(cls, -1, nbytes + HUGE_PAGE, **ANONYMOUS)
        except (OSError, OverflowError) as error:
            raise OutOfMemoryError(f"Cannot allocate {nbytes:,} bytes on cpu: {error}") from error
        address = ctypes.addressof(ctypes.c_char.from_buffer(self))
        self._start = -address % HUGE_PAGE
        # Whole huge pages only: a short tail must not cost a full one.
        advise_huge_pages(address + self._start, nbytes - nbytes % HUGE_PAGE, wanted=huge)
        return self

    def tensor(self, offset: int, nbytes: int, dtype: torch.dtype) -> torch.Tensor:
        count = nbytes // dtype.itemsize
        return torch.frombuffer(self, dtype=dtype, count=count, offset=self._start + offset)


class _Chunks:
    """Hands out consecutive pieces of the newest chunk."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._newest: weakref.ref[_Mapping] | None = None  # Weak: only its pieces keep it alive.
        self._used = 0

    def carve(self, nbytes: int) -> torch.Tensor:
        with self._lock:
            chunk = self._newest() if self._newest else None
            if chunk is None or self._used + nbytes > _CHUNK:
                chunk = _Mapping(_CHUNK)
                self._newest, self._used = weakref.ref(chunk), 0
            offset = self._used
            self._used += round_up(nbytes, mmap.PAGESIZE)
        return chunk.tensor(offset, nbytes, torch.uint8)


_chunks = _Chunks()
at_fork(after_in_child=_chunks.reset)  # Another thread may hold the lock at the fork.


def size_in_bytes(shape: Sequence[int], dtype: torch.dtype) -> int:
    if not isinstance(shape, Sequence) or not all(isinstance(size, Integral) for size in shape):
        raise ArgumentTypeError(f"A shape is a sequence of integers, not {shape!r}.")
    if not isinstance(dtype, torch.dtype):
        raise ArgumentTypeError(f"A dtype is one of PyTorch's, like torch.float32, not {dtype!r}.")
    if any(size < 0 for size in shape):
        raise ArgumentError(f"A size cannot be negative, but the shape is {tuple(shape)}.")
    return math.prod(shape) * dtype.itemsize
