"""A convolution's weights in int8, laid out to be broadcast a word at a time."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from braze.backends.base.formats import WeightFormat
from braze.backends.base.quantized import QuantizedMatrix
from braze.backends.base.weights import Facts, PackedWeight
from braze.errors import ArgumentError
from braze.runtime.arithmetic import round_up

FILTER_FORMAT = WeightFormat(
    "int8", range(-128, 128), 256, rotated=False, scale_dtype=torch.float32, trials=()
)
"""Not rotated, since each window's inputs would then have to be."""


@dataclass(frozen=True, eq=False)
class PackedFilters(PackedWeight):
    """`words` [groups, out, words of a group] holds four signed levels each, padded with zeros.

    `scales` and `totals` are [groups, out]. A total is the sum of a group's levels, which takes the
    inputs' zero point out of a product.
    """

    words: Tensor
    scales: Tensor
    totals: Tensor

    @staticmethod
    def of(matrix: QuantizedMatrix, dtype: torch.dtype) -> "PackedFilters":
        """The same codes and scales. `dtype` is that of the weights that they stand for."""
        if matrix.format != FILTER_FORMAT or matrix.order is not None:
            raise ArgumentError("these codes are not those of a quantised convolution")
        levels = (matrix.codes ^ 0x80).view(torch.int8)
        levels[:, matrix.columns :] = 0
        groups = levels.view(len(levels), -1, FILTER_FORMAT.group).transpose(0, 1)
        groups = groups[:, :, : round_up(matrix.columns, 4)].contiguous()
        facts = Facts.of(matrix, FILTER_FORMAT, False, dtype)
        scales, totals = matrix.scales.T.contiguous(), groups.sum(-1, dtype=torch.int32)
        return PackedFilters(*facts, groups.view(torch.int32), scales, totals)

    @property
    def nbytes(self) -> int:
        return self.words.nbytes + self.scales.nbytes + self.totals.nbytes

    def unpack(self) -> Tensor:
        values = self.words.view(torch.int8) * self.scales[:, :, None]
        return values.transpose(0, 1).flatten(1)[:, : self.in_features].contiguous()

    def quantized(self) -> QuantizedMatrix:
        levels = self.words.view(torch.uint8).transpose(0, 1).flatten(1)
        codes = F.pad(levels, (0, -levels.shape[1] % FILTER_FORMAT.group)) ^ 0x80
        return QuantizedMatrix(FILTER_FORMAT, self.in_features, codes, self.scales.T.contiguous())
