"""Bringing tensors of any strides into the forms that backends take.

Copies are submitted as steps, so a launch graph repeats them.
"""

import math

import torch
from torch import Tensor

from braze.runtime.graph import submit_on_host


def copy(source: Tensor, destination: Tensor) -> None:
    """Copy now, and on each replay."""
    submit_on_host("copy", lambda: destination.copy_(source))


def has_dense_rows(tensor: Tensor) -> bool:
    """Whether a kernel can read the last dimension as plain consecutive values."""
    return (tensor.stride(-1) == 1 or tensor.shape[-1] <= 1) and not tensor.is_neg()


def view_as(tensor: Tensor, shape: tuple[int, ...]) -> Tensor | None:
    """A view of that shape with dense rows, if the strides allow one."""
    if tensor.shape != shape:
        try:
            tensor = tensor.view(shape)
        except RuntimeError:
            return None
    return tensor if has_dense_rows(tensor) else None


def dense(tensor: Tensor, shape: tuple[int, ...] | None = None) -> Tensor:
    """`tensor`, reshaped if asked, with dense rows: a view where possible, or else a copy."""
    shape = tensor.shape if shape is None else shape
    view = view_as(tensor, shape)
    if view is not None:
        return view
    staged = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    copy(tensor, staged)
    return staged.view(shape)


def optional(tensor: Tensor | None, shape: tuple[int, ...] | None = None) -> Tensor | None:
    """`dense`, for an argument that may be absent."""
    return None if tensor is None else dense(tensor, shape)


def matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """`shape` with all but its last dimension merged."""
    return math.prod(shape[:-1]), shape[-1]


def byte_range(tensor: Tensor) -> range:
    """The addresses from the first byte of `tensor` to its last."""
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return range(start, start + tensor.nbytes)
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return range(start, start + (reach + 1) * tensor.element_size())


def may_overlap(first: range, second: range) -> bool:
    """Whether two ranges of addresses meet."""
    return max(first.start, second.start) < min(first.stop, second.stop)


def is_same_view(first: Tensor, second: Tensor) -> bool:
    """Whether each element of one is the same element of the other."""
    return (
        first.data_ptr() == second.data_ptr()
        and first.dtype == second.dtype
        and first.shape == second.shape
        and first.stride() == second.stride()
    )


def repeats_elements(tensor: Tensor) -> bool:
    """Whether the strides may make two indices name one element, as `expand` does."""
    if tensor.is_contiguous():
        return False
    reach = 0
    for step, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and step <= reach:
            return True
        reach += (size - 1) * step
    return False
