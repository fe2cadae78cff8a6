"""Giving back the pages of a weight that was mapped from a checkpoint."""

import mmap

from torch import Tensor

from braze.system import memory


def mapped_pages(tensor: Tensor) -> range:
    """The addresses of the whole pages under `tensor`, unless PyTorch allocated it and frees it."""
    is_dense = tensor.is_contiguous() or tensor.t().is_contiguous()
    if not (tensor.is_cpu and is_dense) or tensor.untyped_storage().resizable():
        return range(0)
    start, end = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
    return range(start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE)


def page_out(pages: range) -> None:
    """A file stays mapped while any of its tensors lives. This is advice, and loses no data."""
    if pages:
        memory.page_out(pages.start, len(pages))
