"""Weights packed ahead of time, and the form in which they are stored."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch

from braze.backends.base.formats import WeightFormat, dtype_name
from braze.backends.base.quantized import QuantizedMatrix
from braze.errors import StateError

PORTABLE = "rows-1"
"""The layout of `QuantizedMatrix`. Users keep weights in it, so every later version reads it."""


class StoredWeight(NamedTuple):
    """JSON values and plain tensors, from which `ops.restore_weight` rebuilds a packed weight."""

    description: dict[str, Any]
    tensors: dict[str, torch.Tensor]


class Facts(NamedTuple):
    """The fields that every `PackedWeight` starts with."""

    format: WeightFormat
    out_features: int
    in_features: int
    gated: bool
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(
        matrix: torch.Tensor | QuantizedMatrix,
        format: WeightFormat,
        gated: bool,
        dtype: torch.dtype,
    ) -> "Facts":
        return Facts(format, matrix.shape[0], matrix.shape[1], gated, dtype, matrix.device)


@dataclass(frozen=True, eq=False)
class PackedWeight(ABC):
    """A linear layer's [out_features, in_features] matrix in a backend's own layout.

    When `gated`, the first half of the rows is the gate and the second half what it multiplies.
    `dtype` is that of the matrix that was packed.
    """

    format: WeightFormat
    out_features: int
    in_features: int
    gated: bool
    dtype: torch.dtype
    device: torch.device

    @property
    def shape(self) -> torch.Size:
        """The shape of the matrix."""
        return torch.Size((self.out_features, self.in_features))

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The memory that the packed form takes."""

    @abstractmethod
    def unpack(self) -> torch.Tensor:
        """The matrix that the packed form stands for; float32 if it is quantised."""

    def quantized(self) -> QuantizedMatrix:
        """The codes and scales of a quantised weight, exactly."""
        raise StateError(f"a {type(self).__name__} cannot give its codes and scales")

    def stored(self, *, native: bool = False) -> StoredWeight:
        """An exact form that any backend, and any later version, restores.

        If `native`, the tensors are the weight's own memory, and restoring copies nothing. Only
        the same backend, instruction set and version may be able to.
        """
        parts = (
            self.quantized().tensors() if self.format.is_quantized else {"values": self.unpack()}
        )
        return self._stored(PORTABLE, {name: part.contiguous() for name, part in parts.items()})

    def untraced(self, describe: Callable[[Self], str]) -> str:
        """`describe(self)`, as a constant. PyTorch 2.11 passes a weight only to its own method."""
        return describe(self)

    # What `torch.compiler.assume_constant_result` does, without its second of imports.
    untraced._dynamo_marked_constant = True  # type: ignore[attr-defined]

    def _stored(self, layout: object, tensors: dict[str, torch.Tensor]) -> StoredWeight:
        description = {
            "layout": layout,
            "format": self.format.describe(),
            "shape": list(self.shape),
            "gated": self.gated,
            "dtype": dtype_name(self.dtype),
        }
        return StoredWeight(description, tensors)
