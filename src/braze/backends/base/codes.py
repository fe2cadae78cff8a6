"""Packing codes of 1 to 8 bits, in the one order that stored weights and every backend share.

A run of 32 codes takes one int32 for each bit of a code. Each field of the codes (see
`WeightFormat.fields`) takes as many of those words as it has bits: with `n` bits, its bytes hold
the first `4n` codes in their lowest bits, the next `4n` above those, and so on. So a shift and a
mask turn any word into four consecutive codes, one a byte, which is what dot products read.
"""

import torch
from torch import Tensor

from braze.backends.base.formats import RUN, WeightFormat


def pack_codes(codes: Tensor, format: WeightFormat) -> Tensor:
    """uint8 `codes` [rows, columns], in whole runs, as bytes [rows, columns * bits / 8]."""
    if format.bits == 8:
        return codes
    runs, fields = _runs(codes, RUN), []
    for low, size in format.fields:
        layers = (runs >> low & (1 << size) - 1).split(4 * size, -1)
        field = layers[0].clone()
        for index, layer in enumerate(layers[1:], 1):
            field |= layer << index * size
        fields.append(field)
    return torch.cat(fields, -1).flatten(1)


def unpack_codes(packed: Tensor, format: WeightFormat) -> Tensor:
    """The inverse of `pack_codes`."""
    if format.bits == 8:
        return packed
    runs = _runs(packed, 4 * format.bits)
    codes = runs.new_zeros((*runs.shape[:2], RUN))
    for low, size in format.fields:
        codes |= split_bytes(runs[..., 4 * low : 4 * (low + size)], size) << low
    return codes.flatten(1)


def split_bytes(data: Tensor, bits: int) -> Tensor:
    """Along the last dimension: the lowest `bits` bits of every byte, then the next, and so on."""
    return torch.cat([data >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], -1)


def _runs(rows: Tensor, size: int) -> Tensor:
    return torch.unflatten(rows, 1, (rows.shape[1] // size, size))
