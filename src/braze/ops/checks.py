"""Argument checks that operators share. Each error names the argument and what it should be."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Real

import torch
from torch import Tensor

from braze.backends.base import PackedWeight
from braze.errors import ArgumentError, ArgumentTypeError

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
INDICES = (torch.int32, torch.int64)

Shape = Sequence[int | str]
"""A size for each dimension, or a name where any size will do."""

_trusted: ContextVar[bool] = ContextVar("trusted_indices", default=False)


@contextmanager
def trusted_indices() -> Iterator[None]:
    """For a caller that made its indices on the host: read none back from an accelerator.

    Each read would stall the device, whose kernels mask their indices anyway.
    """
    token = _trusted.set(True)
    try:
        yield
    finally:
        _trusted.reset(token)


def may_read(values: Tensor) -> bool:
    """Whether a check should look at the values themselves."""
    return values.is_cpu or not _trusted.get()


def tensor(name: str, value: object, dtypes: Sequence[torch.dtype], shape: Shape | None) -> None:
    """`value` is an ordinary tensor of one of `dtypes`, and has `shape` if that is given."""
    if not isinstance(value, Tensor):
        raise ArgumentTypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested:
        raise ArgumentError(f"{name} must be a dense tensor, not a sparse or nested one")
    if value.dtype not in dtypes:
        allowed = ", ".join(map(str, dtypes))
        raise ArgumentError(f"{name} has dtype {value.dtype}; it must be one of {allowed}")
    if shape is not None and value.shape != shape and not _fits(value.shape, shape):
        wanted = ", ".join(map(str, shape))
        raise ArgumentError(f"{name} has shape {list(value.shape)}; it must be [{wanted}]")


def _fits(actual: Sequence[int], wanted: Shape) -> bool:
    if len(actual) != len(wanted):
        return False
    for size, want in zip(actual, wanted, strict=True):
        if size != want and type(want) is not str:
            return False
    return True


def floats(name: str, value: object, shape: Shape | None = None) -> None:
    """`value` is a floating-point tensor."""
    tensor(name, value, FLOATS, shape)


def indices(name: str, value: object, shape: Shape | None = None) -> None:
    """`value` is an int32 or int64 tensor."""
    tensor(name, value, INDICES, shape)


def rows(name: str, value: Tensor) -> None:
    """`value` is a floating-point tensor with a last dimension."""
    floats(name, value)
    if value.ndim == 0:
        raise ArgumentError(f"{name} must have at least one dimension")


def matrix(name: str, value: Tensor | PackedWeight) -> None:
    """`value` is a packed weight, or a floating-point matrix."""
    if not isinstance(value, PackedWeight):
        floats(name, value, ("rows", "columns"))


def within(name: str, values: Tensor, low: float, high: float) -> None:
    """Every element lies between `low` and `high`, both included."""
    if values.numel() and may_read(values):
        for extreme in map(Tensor.item, torch.aminmax(values.detach())):
            if not low <= extreme <= high:
                raise ArgumentError(f"{name} holds {extreme}, outside {low} to {high}")


def number(name: str, value: object, low: float = -math.inf) -> None:
    """`value` is a finite number, and at least `low`."""
    if not isinstance(value, Real):
        raise ArgumentTypeError(f"{name} must be a number, not {type(value).__name__}")
    if not math.isfinite(value):
        raise ArgumentError(f"{name} is {value}; it must be finite")
    if value < low:
        raise ArgumentError(f"{name} is {value}; it must be at least {low}")


def count(name: str, value: object, low: int) -> None:
    """`value` is an int, and at least `low`."""
    if isinstance(value, bool) or not isinstance(value, int):
        raise ArgumentTypeError(f"{name} must be an int, not {type(value).__name__}")
    number(name, value, low)


def choice(name: str, value: object, allowed: Sequence[object]) -> None:
    """`value` is one of `allowed`."""
    if value not in allowed:
        raise ArgumentError(f"{name} is {value!r}; it must be one of {list(allowed)}")
