"""Weights packed ahead of time, and the facts of the quantised formats that backends share.

Before quantising, a matrix has its columns divided by `column_balance` and its rows put through
`rotate`. Inputs are multiplied by the balance and rotated alike, so products stay the same.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

import torch

WeightFormat = Literal["int8", "int4", "none"]

BLOCK = 64
"""Quantised rows are rotated in blocks of this many values, and padded to a multiple of it."""

INT4_GROUP = 32
"""This many int4 weights share a scale."""

INT4_LEVELS = (-45, -36, -29, -23, -17, -12, -8, -4, 0, 4, 9, 13, 18, 24, 31, 39)
"""What the 16 int4 codes stand for. Rotated weights are near Gaussian, so levels crowd at 0."""

INT4_TRIALS = (0.9, 0.97, 1.04, 1.11, -0.9, -1.0)
"""The scale search maps a group's largest weight to each of these times the first level."""

_BALANCE_PIECE = 1 << 17  # Elements widened at a time; they stay in cache.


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


def rotate(rows: torch.Tensor) -> torch.Tensor:
    """Multiply each block of `rows` by the orthonormal Hadamard matrix, its own inverse."""
    step = rows.new_tensor([[1.0, 1.0], [1.0, -1.0]])
    matrix = step
    while len(matrix) < BLOCK:
        matrix = torch.kron(step, matrix)
    blocks = torch.unflatten(rows, -1, (rows.shape[-1] // BLOCK, BLOCK))
    return torch.matmul(blocks, matrix / BLOCK**0.5).flatten(-2)


def column_balance(weight: torch.Tensor, format: WeightFormat) -> torch.Tensor:
    """How much each column varies, relative to its rows: float32, and near 1 for a typical one.

    Trained models pair small weights with large inputs. Evening out the one evens out the other,
    with no calibration data, and halves the KL divergence of int4.
    """
    rows, columns = weight.shape
    mean, energy = torch.zeros(2, columns, dtype=torch.float32, device=weight.device)
    if not weight.numel():
        return torch.ones_like(energy)
    for piece in torch.split(weight, max(_BALANCE_PIECE // columns, 1)):
        values = piece.to(torch.float32, copy=True)
        shares = (columns**0.5 / values.norm(dim=1)).nan_to_num_(0, posinf=0)
        mean.addmv_(values.T, shares)  # In place, where autocast does not reach.
        energy.addmv_(values.square_().T, shares.square())
    # An offset that all rows share, as an output head's do, says little of the input's size. A
    # sixteenth of it counts, so that a constant column is not magnified without bound.
    spread = energy / rows - (mean / rows).square() * (15 / 16)
    # With int8 the inputs' own rounding matters as much, and it gains from half the correction.
    balance = spread.pow(0.5 if format == "int4" else 0.25).nan_to_num(1, posinf=1)
    # Rounding hides the order of the sums, which varies with the number of threads.
    return torch.clamp(balance, min=2**-8).bfloat16().float()
