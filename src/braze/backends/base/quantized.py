"""A matrix as codes and scales, row by row: the form that is stored, and that backends pack."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from braze.backends.base.codes import unpack_codes
from braze.backends.base.formats import WeightFormat
from braze.backends.base.rotation import rotate
from braze.errors import ArgumentError
from braze.runtime.arithmetic import round_up

PIECE = 1 << 20
"""Conversions take about this many weights at a time, which bounds their memory."""


def row_pieces(rows: int, columns: int, multiple: int = 1) -> Iterator[slice]:
    """Cover the rows of a matrix with pieces, each a multiple of `multiple` rows."""
    size = round_up(max(PIECE // max(columns, 1), 1), multiple)
    return (slice(start, min(start + size, rows)) for start in range(0, rows, size))


@dataclass(frozen=True, eq=False)
class QuantizedMatrix:
    """A matrix of `columns` columns, whose rows are padded to the format's `column_multiple`."""

    format: WeightFormat
    columns: int
    codes: Tensor
    scales: Tensor
    balance: Tensor | None = None

    def __post_init__(self) -> None:
        format = self.format
        if not isinstance(self.codes, Tensor) or self.codes.ndim != 2 or not format.rotated:
            raise ArgumentError("codes must be a matrix, in a quantised format")
        rows, width = len(self.codes), round_up(self.columns, format.column_multiple)
        expected = {
            "codes": ((torch.uint8,), (rows, width * format.bits // 8)),
            "scales": ((format.scale_dtype, torch.float32), (rows, width // format.scale_span)),
            "balance": ((torch.float32,), (self.columns,)),
        }
        for name, (dtypes, shape) in expected.items():
            part = getattr(self, name)
            if not isinstance(part, Tensor) or part.dtype not in dtypes or part.shape != shape:
                raise ArgumentError(f"{name} must be {dtypes[0]} of shape {list(shape)}")

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.columns

    @property
    def device(self) -> torch.device:
        return self.codes.device

    def tensors(self) -> dict[str, Tensor]:
        """The parts that the format has, by name."""
        return {name: part for name, part in vars(self).items() if isinstance(part, Tensor)}

    @staticmethod
    def zeros(
        format: WeightFormat, rows: int, columns: int, balance: Tensor | None
    ) -> "QuantizedMatrix":
        width = round_up(columns, format.column_multiple)
        codes = torch.zeros(rows, width * format.bits // 8, dtype=torch.uint8, device="cpu")
        scales = codes.new_zeros((rows, width // format.scale_span), dtype=format.scale_dtype)
        return QuantizedMatrix(format, columns, codes, scales, balance)

    def take_rows(self, rows: Tensor) -> "QuantizedMatrix":
        return replace(self, codes=self.codes[rows], scales=self.scales[rows])

    def dequantize(self) -> Tensor:
        """The float32 matrix that this stands for."""
        format = self.format
        table = torch.zeros(1 << format.bits, device=self.device)
        table[: len(format.integers)] = table.new_tensor(format.integers)
        levels = table[unpack_codes(self.codes, format).int()]
        values = levels * self.scales.float().repeat_interleave(format.group, 1)
        assert self.balance is not None
        return rotate(values)[:, : self.columns] * self.balance
