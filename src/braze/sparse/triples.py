"""Sizes that are given once, or for each of x, y and z."""

import operator
from collections.abc import Sequence
from typing import SupportsIndex, TypeAlias

from braze.errors import ArgumentError, ArgumentTypeError

Triple: TypeAlias = tuple[int, ...]
Sizes: TypeAlias = int | Sequence[int]


def integer(name: str, value: SupportsIndex, low: int | None = None) -> int:
    """`value` as an int, which must be at least `low`."""
    try:
        number = operator.index(value)
    except TypeError:
        raise ArgumentTypeError(f"{name} must be an integer, not {value!r}") from None
    if low is not None and number < low:
        raise ArgumentError(f"{name} is {number}; it must be at least {low}")
    return number


def triple(name: str, value: Sizes, low: int | None = None) -> Triple:
    """One integer for each axis."""
    values = value if isinstance(value, Sequence) else (value,) * 3
    if len(values) != 3:
        raise ArgumentError(f"{name} is {value!r}; it must be one integer, or one for each axis")
    return tuple(integer(name, each, low) for each in values)
