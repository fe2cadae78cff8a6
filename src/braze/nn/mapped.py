"""Giving back the pages of a weight that was mapped from a checkpoint."""

import ctypes
import mmap
import sys

from torch import Tensor

_MADV_PAGEOUT = 21


def mapped_pages(tensor: Tensor) -> range:
    """The addresses of the whole pages under `tensor`, unless PyTorch allocated it and frees it."""
    is_dense = tensor.is_contiguous() or tensor.t().is_contiguous()
    if not (tensor.is_cpu and is_dense) or tensor.untyped_storage().resizable():
        return range(0)
    start, end = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
    return range(start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE)


def page_out(pages: range) -> None:
    """A file stays mapped while any of its tensors lives. This is advice, and loses no data."""
    if pages and sys.platform == "linux":
        start, length = ctypes.c_void_p(pages.start), ctypes.c_size_t(len(pages))
        ctypes.CDLL(None).madvise(start, length, _MADV_PAGEOUT)
