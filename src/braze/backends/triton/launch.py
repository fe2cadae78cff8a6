"""The `@kernel` decorator, and the forms in which kernels take tensors."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import triton
from torch import Tensor


class Matrix(NamedTuple):
    """[rows, columns], with dense rows."""

    data: Tensor
    stride: int


class Heads(NamedTuple):
    """[rows, heads, ...], where each head is dense."""

    data: Tensor
    stride: int
    head_stride: int


def matrix(tensor: Tensor) -> Matrix:
    return Matrix(tensor, tensor.stride(0))


def optional_matrix(tensor: Tensor | None) -> Matrix | None:
    return None if tensor is None else matrix(tensor)


def heads(tensor: Tensor) -> Heads:
    return Heads(tensor, tensor.stride(0), tensor.stride(1))


class Kernel:
    """A Triton kernel, launched as `kernel(grid, *arguments, **constants)`.

    Triton compiles anew when an integer becomes 1 or a multiple of 16. Arguments named `n_...`
    are exempt: they are the counts that change from request to request. It also does when an
    address stops being a multiple of 16, except for the tensors named in `unaligned`.
    """

    def __init__(self, function: Callable[..., None], unaligned: Sequence[str] = ()) -> None:
        counts = [name for name in inspect.signature(function).parameters if name.startswith("n_")]
        self.name = function.__name__
        self.jitted = triton.jit(
            function, do_not_specialize=counts, do_not_specialize_on_alignment=unaligned
        )

    def __call__(self, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        if all(grid):
            self.jitted[grid](*arguments, **{"enable_fp_fusion": True} | constants)


kernel = Kernel
