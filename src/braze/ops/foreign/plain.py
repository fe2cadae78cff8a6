"""Matrices from plain tensors of codes and scales, as quantised safetensors files yield them."""

import torch
from torch import Tensor

from braze.backends.base import QuantizedMatrix, WeightFormat
from braze.backends.base.codes import pack_codes
from braze.backends.base.formats import RUN
from braze.backends.base.quantized import grouped, row_pieces
from braze.errors import ArgumentError, ArgumentTypeError
from braze.ops import checks
from braze.ops.foreign.gguf import GGUF_FORMATS
from braze.runtime.arithmetic import cdiv

_SCALES = (torch.float16, torch.bfloat16, torch.float32)
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def matrix_from_codes(
    codes: Tensor,
    scales: Tensor,
    *,
    bits: int,
    group: int | None = None,
    zero_points: Tensor | None = None,
    group_index: Tensor | None = None,
) -> QuantizedMatrix:
    """The matrix `(codes - zero_points) * scales`, as AWQ, GPTQ and compressed-tensors make it.

    `codes` [out, in] count from 0 if uint8, and are signed if int8; `zero_points` count alike,
    and are by default the middle code. They and `scales` are [out, groups]. Column `j` is in
    group `group_index[j]` (GPTQ's `g_idx`), or else `j // group`, or else the only one.
    """
    checks.tensor("codes", codes, (torch.uint8, torch.int8), ("out_features", "in_features"))
    checks.choice("bits", bits, range(2, 9))
    rows, columns = codes.shape
    if group is not None:
        checks.count("group", group, low=1)
    size = group or max(columns, 1)
    groups = cdiv(columns, size) if group_index is None else "groups"
    checks.tensor("scales", scales, _SCALES, (rows, groups))
    if group_index is None:
        group_index = torch.arange(columns, device=codes.device) // size
    checks.indices("group_index", group_index, (columns,))
    checks.within("group_index", group_index, 0, scales.shape[1] - 1)

    half = 1 << bits - 1
    lowest = -half if codes.dtype == torch.int8 else 0
    checks.within("codes", codes, lowest, lowest + 2 * half - 1)
    if zero_points is not None:
        checks.tensor("zero_points", zero_points, _INTEGERS, scales.shape)
        middle = lowest + half
        checks.within("zero_points", zero_points, middle - 128, middle + 127)
        zero_points = (zero_points.short() - middle).to(torch.int8)
    _check_devices(codes, scales, zero_points, group_index)
    format = WeightFormat(
        f"{'symmetric' if zero_points is None else 'affine'}{bits}",
        range(-half, half),
        rotated=False,
        scale_dtype=scales.dtype,
        offset=None if zero_points is None else "zero_point",
    )
    unsigned = codes.view(torch.uint8)
    return grouped(
        format,
        lambda part: unsigned[part] + -lowest,
        group_index.long(),
        scales.detach(),
        zero_points,
    )


def matrix_from_fp8(
    values: Tensor, scales: Tensor, *, block: tuple[int, int] | None = None
) -> QuantizedMatrix:
    """The matrix `values * scales`, for float8_e4m3fn `values` [out, in].

    There is one scale, or one for each row, or one for each `block` of (rows, columns).
    """
    checks.tensor("values", values, (torch.float8_e4m3fn,), ("out_features", "in_features"))
    checks.tensor("scales", scales, _SCALES, None)
    _check_devices(values, scales)
    rows, columns = values.shape
    if block is None:
        if scales.numel() != 1 and scales.shape not in ((rows,), (rows, 1)):
            raise ArgumentError(
                f"scales has shape {list(scales.shape)}; with no block it must hold 1 or {rows}"
            )
        scales, size = scales.reshape(-1, 1).expand(rows, 1), max(columns, 1)
    else:
        if not isinstance(block, tuple | list) or len(block) != 2:
            raise ArgumentTypeError("block must be a pair: its rows and its columns")
        for side in block:
            checks.count("block", side, low=1)
        height, size = block
        checks.floats("scales", scales, (cdiv(rows, height), cdiv(columns, size)))
        scales = scales[torch.arange(rows, device=values.device) // height]

    def codes(part: slice) -> Tensor:
        piece = values.detach()[part].view(torch.uint8)
        if piece.numel() and (piece & 0x7F).max() == 0x7F:
            raise ArgumentError("values holds NaN")
        return piece

    format = WeightFormat("fp8", values.dtype, rotated=False, scale_dtype=scales.dtype)
    group_index = torch.arange(columns, device=values.device) // size
    return grouped(format, codes, group_index, scales.detach(), None)


def matrix_from_mxfp4(codes: Tensor, exponents: Tensor) -> QuantizedMatrix:
    """The matrix of E2M1 `codes` [out, in / 32, 16] times E8M0 `exponents` [out, in / 32].

    Both are uint8. A byte's low nibble is an even column, and its high nibble the next one.
    """
    checks.tensor("codes", codes, (torch.uint8,), ("out_features", "groups", RUN // 2))
    checks.tensor("exponents", exponents, (torch.uint8,), codes.shape[:2])
    _check_devices(codes, exponents)
    matrix = QuantizedMatrix.empty(GGUF_FORMATS["MXFP4"], len(codes), codes.shape[1] * RUN, codes)
    matrix.scales.copy_(exponents)
    for rows in row_pieces(*matrix.shape):
        pairs = codes[rows].flatten(1).short()
        nibbles = (pairs & 15 | pairs >> 4 << 8).contiguous().view(torch.uint8)
        matrix.codes[rows] = pack_codes(nibbles, matrix.format)
    return matrix


def _check_devices(*tensors: Tensor | None) -> None:
    if len({tensor.device for tensor in tensors if tensor is not None}) > 1:
        raise ArgumentError("the codes and their scales must be on one device")
