"""GGUF's block types. Each is a format, and a function that sorts the bytes of its blocks."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from braze.backends.base import QuantizedMatrix, WeightFormat
from braze.backends.base.codes import (
    EACH_BYTE,
    as_dtype,
    pack_subscales,
    pack_words,
    split_fields,
    to_bytes,
    to_words,
)
from braze.backends.base.quantized import row_pieces
from braze.errors import ArgumentError
from braze.ops import checks

_SUPER_BLOCK = 256
_NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# Twice the values of E2M1, which is why a uint8 scale is half of what E8M0 means.
_DOUBLED_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


class _Blocks(NamedTuple):
    """Codes are bytes [blocks, n] that are packed already, or int32 words of four codes each."""

    codes: Tensor
    scales: Tensor
    minimums: Tensor | None = None
    subscales: Sequence[Tensor] = ()


def _fields(data: Tensor, bits: int, span: int) -> Tensor:
    return split_fields(to_words(data), bits, span)


def _five_bits(low: Tensor, high: Tensor) -> Tensor:
    """Bit `i` of `high` is the top bit of code `i`. The product spreads four bits over a word."""
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=high.device)[:, None]
    return _fields(low, 4, 16) | ((to_words(high) >> shifts & 15) * 0x204081 & EACH_BYTE) << 4


def _six_bit_pairs(data: Tensor) -> list[Tensor]:
    """The subscales and subminimums of Q4_K and Q5_K. The later ones borrow the earlier's bytes."""
    scales, minimums, later = torch.split(data.T.contiguous(), 4)
    return [
        scales & 63,
        later & 15 | scales >> 6 << 4,
        minimums & 63,
        later >> 4 | minimums >> 6 << 4,
    ]


def _q2_k(subscales: Tensor, codes: Tensor, scale: Tensor, minimum: Tensor) -> _Blocks:
    return _Blocks(_fields(codes, 2, 32), scale, minimum, [subscales.T & 15, subscales.T >> 4])


def _q3_k(high: Tensor, low: Tensor, nibbles: Tensor, tops: Tensor, scale: Tensor) -> _Blocks:
    upper = torch.cat([tops.T >> shift & 3 for shift in range(0, 8, 2)])
    subscales = torch.cat((nibbles.T & 15, nibbles.T >> 4)) | upper << 4
    codes = _fields(low, 2, 32) | _fields(high, 1, 32) << 2
    return _Blocks(codes, scale, None, [subscales.int() - 32])


def _q4_k(scale: Tensor, minimum: Tensor, subscales: Tensor, codes: Tensor) -> _Blocks:
    return _Blocks(_fields(codes, 4, 32), scale, minimum, _six_bit_pairs(subscales))


def _q5_k(scale: Tensor, minimum: Tensor, subscales: Tensor, high: Tensor, low: Tensor) -> _Blocks:
    codes = _fields(low, 4, 32) | _fields(high, 1, 32) << 4
    return _Blocks(codes, scale, minimum, _six_bit_pairs(subscales))


def _q6_k(low: Tensor, high: Tensor, subscales: Tensor, scale: Tensor) -> _Blocks:
    return _Blocks(_fields(low, 4, 64) | _fields(high, 2, 32) << 4, scale, None, [subscales.T])


def _iq4_xs(scale: Tensor, tops: Tensor, nibbles: Tensor, codes: Tensor) -> _Blocks:
    subscales = [
        nibbles[:, n // 2] >> n % 2 * 4 & 15 | (tops[:, n // 4] >> n % 4 * 2 & 3) << 4
        for n in range(8)
    ]
    return _Blocks(codes, scale, None, [torch.stack(subscales).int() - 32])


def _scale_and_codes(scale: Tensor, codes: Tensor) -> _Blocks:
    return _Blocks(codes, scale)


class _Type(NamedTuple):
    """`sort` takes the parts of the blocks, whose `sizes` are in bytes."""

    format: WeightFormat
    sizes: tuple[int, ...]
    sort: Callable[..., _Blocks]


def _format(
    name: str, levels: Sequence[int], group: int = 32, subscale_bits: int = 0, **options: Any
) -> WeightFormat:
    subgroups = _SUPER_BLOCK // group if subscale_bits else 1
    options = {"rotated": False, "scale_dtype": torch.float16, **options}
    return WeightFormat(
        name, levels, group, subgroups=subgroups, subscale_bits=subscale_bits, **options
    )


_TYPES = {
    each.format.name.upper(): each
    for each in (
        _Type(_format("q4_0", range(-8, 8)), (2, 16), _scale_and_codes),
        _Type(
            _format("q4_1", range(16), offset="minimum"),
            (2, 2, 16),
            lambda scale, minimum, codes: _Blocks(codes, scale, minimum),
        ),
        _Type(
            _format("q5_0", range(-16, 16)),
            (2, 4, 16),
            lambda scale, high, low: _Blocks(_five_bits(low, high), scale),
        ),
        _Type(
            _format("q5_1", range(32), offset="minimum"),
            (2, 2, 4, 16),
            lambda scale, minimum, high, low: _Blocks(_five_bits(low, high), scale, minimum),
        ),
        _Type(
            _format("q8_0", range(-128, 128)),
            (2, 32),
            lambda scale, levels: _Blocks(levels ^ 0x80, scale),
        ),
        _Type(_format("q2_k", range(4), 16, 4, offset="minimum"), (16, 64, 2, 2), _q2_k),
        _Type(_format("q3_k", range(-4, 4), 16, 6), (32, 64, 8, 4, 2), _q3_k),
        _Type(_format("q4_k", range(16), 32, 6, offset="minimum"), (2, 2, 12, 128), _q4_k),
        _Type(_format("q5_k", range(32), 32, 6, offset="minimum"), (2, 2, 12, 32, 128), _q5_k),
        _Type(_format("q6_k", range(-32, 32), 16, 8), (128, 64, 16, 2), _q6_k),
        _Type(_format("iq4_nl", _NON_LINEAR), (2, 16), _scale_and_codes),
        _Type(_format("iq4_xs", _NON_LINEAR, 32, 6), (2, 2, 4, 128), _iq4_xs),
        _Type(_format("mxfp4", _DOUBLED_FP4, scale_dtype=torch.uint8), (1, 16), _scale_and_codes),
    )
}

GGUF_FORMATS = {name: each.format for name, each in _TYPES.items()}
"""The types that `matrix_from_gguf` takes, by GGUF's names for them."""


def matrix_from_gguf(type_name: str, blocks: Tensor) -> QuantizedMatrix:
    """A copy of the matrix whose rows a GGUF file holds as `blocks`, uint8 [rows, bytes]."""
    checks.choice("type_name", type_name, list(_TYPES))
    checks.tensor("blocks", blocks, (torch.uint8,), ("rows", "bytes"))
    format, sizes, sort = _TYPES[type_name]
    count, rest = divmod(blocks.shape[1], sum(sizes))
    if rest:
        raise ArgumentError(
            f"a row of {blocks.shape[1]} bytes is not whole {type_name} blocks of {sum(sizes)}"
        )
    matrix = QuantizedMatrix.empty(format, len(blocks), count * format.scale_span, blocks)
    for rows in row_pieces(*matrix.shape):
        fields = torch.split(blocks[rows].reshape(-1, sum(sizes)), list(sizes), 1)
        codes, scales, minimums, subscales = sort(*fields)
        parts = {
            "codes": codes if codes.dtype == torch.uint8 else to_bytes(pack_words(codes, format)),
            "scales": as_dtype(scales, format.scale_dtype),
        }
        if subscales:
            parts["subscales"] = pack_subscales(torch.cat(list(subscales)), format)
        if minimums is not None:  # Super-blocks subtract theirs.
            parts["offsets"] = as_dtype(minimums, format.scale_dtype) * (-1 if subscales else 1)
        for name, part in parts.items():
            matrix.tensors()[name][rows].view(part.shape).copy_(part)
    return matrix
