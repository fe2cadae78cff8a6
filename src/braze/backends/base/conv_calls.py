"""The calls that slide a window over images: convolution and pooling."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from braze.backends.base.calls import Call
from braze.backends.base.filters import PackedFilters
from braze.expr import Let


class Axis(NamedTuple):
    """How a window slides along one dimension, to give `outputs` results.

    Tap `t` of output `o` lies at `o * stride + t * dilation - padding`. All that lies outside the
    image is padding, on either side.
    """

    outputs: int
    taps: int
    stride: int = 1
    padding: int = 0
    dilation: int = 1

    @property
    def reach(self) -> int:
        """How far the windows extend, from the start of the padding."""
        return (self.outputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1


@dataclass(frozen=True)
class Windowed(Call):
    """`epilogue` of a value for each window of `x` [batch, channels, height, width].

    The output is [batch, out channels, pixels]. The epilogue's steps are flat, as an `Assembler`
    makes them. Its inputs are the window's value and then `operands`, each of which is shaped like
    the output, or is [batch, out channels], or is a number.
    """

    x: Tensor
    rows: Axis
    columns: Axis
    epilogue: Let
    operands: tuple[Tensor | float, ...]

    def tensors(self) -> Iterator[Tensor]:
        return (each for each in super().tensors() if isinstance(each, Tensor))


@dataclass(frozen=True)
class Convolution(Windowed):
    """`weight` is [out channels, channels of a group * taps]. Padding is zero."""

    weight: Tensor | PackedFilters
    groups: int


@dataclass(frozen=True)
class MaxPool(Windowed):
    """A window's largest value, or NaN if it has one. Padding is minus infinity."""
