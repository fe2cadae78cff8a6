"""What a rule works with: a call's arguments, and the description that it fills in."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple, TypeAlias

import torch

from braze.expr import Cast, Expr, Input
from braze.fusion.layout import Layout, broadcast_shape
from braze.fusion.operation import Kind

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (torch.float32, *HALVES)
DTYPES = (*FLOATS, torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


class Unfusable(Exception):  # noqa: N818 - not an error: the call runs eagerly.
    """A call is left to PyTorch, for the reason given."""


def require(condition: object, reason: str = "these arguments are not supported") -> None:
    if not condition:
        raise Unfusable(reason)


class Arg(NamedTuple):
    """Stands for the tensor at this position among a call's tensors."""

    number: int
    layout: Layout
    is_packed: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.layout.dtype


Argument: TypeAlias = Arg | float


class Sketch:
    """`dtype` is the result's, as PyTorch gave it. The shape is the operands' unless it is set."""

    def __init__(self, operands: Sequence[Arg], dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device = dtype, device
        self.layouts = [operand.layout for operand in operands]
        self.kind: Kind = "elementwise"
        self.shape = broadcast_shape([operand.shape for operand in operands])
        self.dims: tuple[int, ...] = ()
        self.options: dict[str, Hashable] = {}
        self.scalars: list[float] = []

    def value(self, argument: Argument, dtype: torch.dtype | None = None) -> Expr:
        """An argument converted to `dtype`, or else to the result's, as PyTorch converts it."""
        dtype = dtype or self.dtype
        if isinstance(argument, Arg):
            source = Input(argument.number)
            return source if argument.dtype == dtype else Cast(source, dtype)
        if dtype.is_floating_point:
            slot = self.unrounded(argument)
            return slot if dtype == torch.float32 else Cast(slot, dtype)
        limits = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        fits = isinstance(argument, int) and limits[0] <= argument <= limits[1]
        require(fits, "a number does not fit the tensor's dtype")
        return Cast(self._slot(int(argument)), dtype)

    def unrounded(self, number: float) -> Expr:
        """A number in float32, even beside half precision."""
        require(isinstance(number, float) or (isinstance(number, int) and abs(number) <= 2**53))
        return self._slot(float(number))

    def _slot(self, number: float) -> Expr:
        self.scalars.append(number)
        return Input(len(self.layouts) + len(self.scalars) - 1)
