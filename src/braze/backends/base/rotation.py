"""What rotated formats do to a matrix before they round it.

Its columns are divided by `column_balance`, and its rows put through `rotate`. Inputs are
multiplied by the balance and rotated alike, so products stay the same.
"""

import torch

from braze.backends.base.formats import BLOCK, WeightFormat

_BALANCE_PIECE = 1 << 17  # Elements widened at a time; they stay in cache.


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
    with no calibration data, and halves the KL divergence of four-bit codes.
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
    balance = spread.pow(format.balance).nan_to_num(1, posinf=1)
    # Rounding hides the order of the sums, which varies with the number of threads.
    return torch.clamp(balance, min=2**-8).bfloat16().float()
