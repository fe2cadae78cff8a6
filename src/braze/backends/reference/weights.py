"""The weight formats, in the plainest layout."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from braze.backends.base.weights import (
    BLOCK,
    INT4_GROUP,
    INT4_LEVELS,
    INT4_TRIALS,
    PackedWeight,
    WeightFormat,
    column_balance,
    rotate,
)

_PIECE = 1 << 22  # Weights quantised at a time; the search takes ten times their memory.


@dataclass(frozen=True, eq=False)
class RowMajorWeight(PackedWeight):
    """`values` are the weights, or their codes as [out, groups, bytes] with a scale per group."""

    values: Tensor
    scales: Tensor | None = None
    balance: Tensor | None = None

    @property
    def nbytes(self) -> int:
        parts = self.values, self.scales, self.balance
        return sum(part.nbytes for part in parts if part is not None)

    def unpack(self) -> Tensor:
        """Scale the codes and rotate them back."""
        if self.scales is None or self.balance is None:
            return self.values
        levels = self.values
        if self.format == "int4":
            codes = torch.cat((levels & 15, levels >> 4), -1)
            levels = self.scales.new_tensor(INT4_LEVELS)[codes.int()]
        return rotate((levels * self.scales).flatten(1))[:, : self.in_features] * self.balance


def pack(weight: Tensor, format: WeightFormat, gated: bool) -> RowMajorWeight:
    """Quantise `weight`, or copy it if the format is "none"."""
    rows, columns = weight.shape
    facts = format, rows, columns, gated, weight.dtype, weight.device
    if format == "none":
        return RowMajorWeight(*facts, weight.clone())
    balance = column_balance(weight, format)
    quantize = _int8 if format == "int8" else _int4
    pieces = [
        quantize(rotate(F.pad(piece.float() / balance, (0, -columns % BLOCK))))
        for piece in torch.split(weight, max(_PIECE // max(columns, 1), 1))
    ]
    values, scales = (torch.cat(parts) for parts in zip(*pieces, strict=True))
    return RowMajorWeight(*facts, values, scales, balance)


def _groups(rows: Tensor, size: int) -> Tensor:
    return torch.unflatten(rows, 1, (rows.shape[1] // size, size))


def _int8(rotated: Tensor) -> tuple[Tensor, Tensor]:
    blocks = _groups(rotated, BLOCK)
    scales = blocks.abs().amax(-1, keepdim=True) / 127
    return (blocks / scales).nan_to_num(0).round().to(torch.int8), scales


def _int4(rotated: Tensor) -> tuple[Tensor, Tensor]:
    """Round to the levels at each trial scale, refit the scale, and keep the closest."""
    groups = _groups(rotated, INT4_GROUP)
    levels = groups.new_tensor(INT4_LEVELS)
    borders = (levels[1:] + levels[:-1]) / 2
    largest = groups.gather(-1, groups.abs().argmax(-1, keepdim=True))
    relative = (groups / largest).nan_to_num(0)

    best_codes = torch.zeros_like(groups, dtype=torch.uint8)
    best_scales, best_fit = torch.zeros_like(largest), torch.full_like(largest, -1)
    for trial in INT4_TRIALS:
        codes = torch.bucketize(relative * (trial * INT4_LEVELS[0]), borders)
        overlap = (levels[codes] * relative).sum(-1, keepdim=True)
        scales = overlap / levels[codes].square().sum(-1, keepdim=True).clamp(min=1)
        better = overlap * scales > best_fit
        best_codes = torch.where(better, codes.to(torch.uint8), best_codes)
        best_scales = torch.where(better, scales, best_scales)
        best_fit = torch.where(better, overlap * scales, best_fit)
    low, high = best_codes.chunk(2, -1)
    return low | (high << 4), best_scales * largest
