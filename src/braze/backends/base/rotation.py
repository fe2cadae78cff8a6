"""What rotated formats do to a matrix before they round it.

Its columns are divided by `column_balance`, and its rows put through `rotate`. Inputs are
multiplied by the balance and rotated alike, so products stay the same.
"""

import torch
import torch.nn.functional as F

from braze.backends.base.formats import BLOCK, WeightFormat

_BALANCE_PIECE = 1 << 18  # Elements widened at a time; they stay in cache.
_BAND = 64  # rows
_LEAST_VARIANCE = 2**-10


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
    with no calibration data. Often only some rows avoid a large input: values do, while queries
    and keys use it as a bias. So the variance that counts is the harmonic mean over bands of rows,
    which follows the smallest.
    """
    rows, columns = weight.shape
    mean, energy, inverse = torch.zeros(3, columns, dtype=torch.float32, device=weight.device)
    if not weight.numel():
        return torch.ones_like(energy)
    full_bands = energy.new_zeros(())
    for piece in torch.split(weight, max(_BALANCE_PIECE // (_BAND * columns), 1) * _BAND):
        sums, squares, counts = _band_sums(piece)
        mean += sums.sum(0)
        energy += squares.sum(0)
        is_full = counts >= _BAND // 2  # Fewer rows give too rough a variance.
        variances = _variance(sums, squares, counts.clamp(min=1))
        inverse += (is_full / (variances + _LEAST_VARIANCE)).sum(0)
        full_bands += is_full.sum()
    variance = _variance(mean, energy, rows)
    gains = _limited((variance + _LEAST_VARIANCE) * inverse / full_bands, format.band_gain)
    balance = (variance / gains).pow(format.balance).nan_to_num(1, posinf=1)
    # Rounding hides the order of the sums, which varies with the number of threads.
    return torch.clamp(balance, min=2**-8).bfloat16().float()


def _band_sums(piece: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """By band of normalised rows: its columns' sums, those of squares, and its rows in use."""
    values = piece.to(torch.float32, copy=True)
    if padding := -len(piece) % _BAND:
        values = F.pad(values, (0, 0, 0, padding))
    bands = torch.unflatten(values, 0, (-1, _BAND))
    shares = (piece.shape[1] ** 0.5 / bands.norm(dim=2)).nan_to_num_(0, posinf=0)[:, None]
    sums, squares = values.new_empty(2, len(bands), 1, piece.shape[1])
    torch.bmm(shares, bands, out=sums)  # Autocast does not reach a call with `out`.
    torch.bmm(shares.square(), bands.square_(), out=squares)
    return sums[:, 0], squares[:, 0], (shares > 0).sum(2)


def _variance(sums: torch.Tensor, squares: torch.Tensor, rows: torch.Tensor | int) -> torch.Tensor:
    # An offset that all rows share, as an output head's do, says little of the input's size. A
    # sixteenth of it counts, so that a constant column is not magnified without bound.
    return squares / rows - (sums / rows).square() * (15 / 16)


def _limited(gains: torch.Tensor, limit: float) -> torch.Tensor:
    """Gains of at least 1, whose mean over each block is at most `limit`.

    A column that is magnified coarsens its whole block. So where a band's small weights do not
    mean a large input, the squared error grows by about that factor at most.
    """
    excess = F.pad((gains - 1).nan_to_num_(0, 0).clamp_(min=0), (0, -len(gains) % BLOCK))
    blocks = excess.view(-1, BLOCK)
    blocks *= ((limit - 1) / blocks.mean(1, keepdim=True)).nan_to_num_(0).clamp_(max=1)
    return 1 + excess[: len(gains)]
