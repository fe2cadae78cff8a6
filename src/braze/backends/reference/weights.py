"""Weights in the plainest layout, and rounding floats to a format."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from braze.backends.base import PackedWeight, QuantizedMatrix, WeightFormat
from braze.backends.base.codes import pack_codes
from braze.backends.base.rotation import column_balance, rotate
from braze.backends.base.weights import Facts

_PIECE = 1 << 22  # Weights quantised at a time; the search takes ten times their memory.


@dataclass(frozen=True, eq=False)
class RowMajorWeight(PackedWeight):
    """The floats as they were, or the codes and scales as they are stored."""

    matrix: Tensor | QuantizedMatrix

    @staticmethod
    def of(
        matrix: Tensor | QuantizedMatrix, format: WeightFormat, gated: bool, dtype: torch.dtype
    ) -> "RowMajorWeight":
        return RowMajorWeight(*Facts.of(matrix, format, gated, dtype), matrix)

    @property
    def nbytes(self) -> int:
        return self.matrix.nbytes

    def unpack(self) -> Tensor:
        return self.matrix if isinstance(self.matrix, Tensor) else self.matrix.dequantize()

    def quantized(self) -> QuantizedMatrix:
        return super().quantized() if isinstance(self.matrix, Tensor) else self.matrix


def pack(weight: Tensor, format: WeightFormat, gated: bool) -> RowMajorWeight:
    """Quantise `weight`, or copy it if the format keeps floats."""
    matrix = quantize(weight, format) if format.is_quantized else weight.clone()
    return RowMajorWeight.of(matrix, format, gated, weight.dtype)


def pack_quantized(matrix: QuantizedMatrix, gated: bool, dtype: torch.dtype) -> RowMajorWeight:
    """Copy codes and scales into dense tensors."""
    parts: dict[str, Any] = {
        name: part.clone(memory_format=torch.contiguous_format)
        for name, part in matrix.tensors().items()
    }
    return RowMajorWeight.of(replace(matrix, **parts), matrix.format, gated, dtype)


def quantize(weight: Tensor, format: WeightFormat) -> QuantizedMatrix:
    """Round a float matrix to a format that `can_quantize`."""
    columns, balance = weight.shape[1], column_balance(weight, format) if format.rotated else None
    padding, pieces = -columns % format.column_multiple, []
    for piece in torch.split(weight, max(_PIECE // max(columns, 1), 1)):
        values = F.pad(piece.float() if balance is None else piece.float() / balance, (0, padding))
        values = rotate(values) if format.rotated else values
        groups = torch.unflatten(values, 1, (values.shape[1] // format.group, format.group))
        codes, scales = (_search if format.trials else _fit_largest)(groups, format)
        pieces.append((pack_codes(codes.flatten(1), format), scales.flatten(1)))
    codes, scales = (torch.cat(parts) for parts in zip(*pieces, strict=True))
    scales = scales if format.rotated else scales.to(format.scale_dtype)
    return QuantizedMatrix(format, columns, codes, scales, balance=balance)


def _nearest(values: Tensor, format: WeightFormat) -> Tensor:
    """The code of the level that is nearest to each value."""
    levels = format.integers
    if isinstance(levels, range):
        return values.round().clamp(levels[0], levels[-1]).long() - levels[0]
    table = values.new_tensor(levels)
    return torch.bucketize(values, (table[1:] + table[:-1]) / 2)


def _fit_largest(groups: Tensor, format: WeightFormat) -> tuple[Tensor, Tensor]:
    scales = groups.abs().amax(-1, keepdim=True) / min(-format.integers[0], format.integers[-1])
    return _nearest((groups / scales).nan_to_num(0), format).to(torch.uint8), scales


def _search(groups: Tensor, format: WeightFormat) -> tuple[Tensor, Tensor]:
    """Round to the levels at each trial scale, refit the scale, and keep the closest."""
    levels = groups.new_tensor(format.integers)
    largest = groups.gather(-1, groups.abs().argmax(-1, keepdim=True))
    relative = (groups / largest).nan_to_num(0)

    best_codes = torch.zeros_like(groups, dtype=torch.uint8)
    best_scales, best_fit = torch.zeros_like(largest), torch.full_like(largest, -1)
    for trial in format.trials:
        codes = _nearest(relative * (trial * format.integers[0]), format)
        overlap = (levels[codes] * relative).sum(-1, keepdim=True)
        scales = overlap / levels[codes].square().sum(-1, keepdim=True).clamp(min=1)
        better = overlap * scales > best_fit
        best_codes = torch.where(better, codes.to(torch.uint8), best_codes)
        best_scales = torch.where(better, scales, best_scales)
        best_fit = torch.where(better, overlap * scales, best_fit)
    return best_codes, best_scales * largest
