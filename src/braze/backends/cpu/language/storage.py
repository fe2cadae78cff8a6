"""Dtypes that exist only in memory: float16 and bfloat16 widen to float32, and bool is a byte."""

import torch

from braze.backends.cpu.language.tracing import current
from braze.backends.cpu.language.values import Value, minimum, where

_BITS = {torch.float16: torch.int16, torch.bfloat16: torch.int16, torch.bool: torch.uint8}
# A float16's bits, moved into place in a float32, read as this many times too small.
_REBIAS = 2.0**112


def bits_dtype(dtype: torch.dtype) -> torch.dtype:
    """What a load of `dtype` gives before `widen`."""
    return _BITS.get(dtype, dtype)


def register_dtype(dtype: torch.dtype) -> torch.dtype:
    """What values of `dtype` are computed in."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def widen(bits: Value, dtype: torch.dtype) -> Value:
    """The value that stored `bits` of `dtype` stand for."""
    if dtype == torch.bfloat16:
        return (bits.to(torch.int32) << 16).view(torch.float32)
    if dtype != torch.float16:
        return bits.to(dtype)
    if current().converts_float16:
        return bits.view(torch.float16).to(torch.float32)
    word = bits.to(torch.int32)
    moved = (word & 0x7FFF) << 13
    finite = (moved.view(torch.float32) * _REBIAS).view(torch.int32)
    magnitude = where(moved >= 0x7C00 << 13, moved | 0x7F800000, finite)
    return (magnitude | (word >> 15 << 31)).view(torch.float32)


def narrow(value: Value, dtype: torch.dtype) -> Value:
    """The bits that store `value` as `dtype`, rounded to the nearest, ties to even."""
    value = value.to(register_dtype(dtype))
    if dtype == torch.bfloat16:
        return where(value.is_nan(), 0x7FC0, _round_off(value, 16)).to(torch.int16)
    if dtype != torch.float16:
        return value.to(bits_dtype(dtype))
    if current().converts_float16:
        return value.to(torch.float16).view(torch.int16)
    size = abs(value)
    normal = minimum(_round_off(size * (1 / _REBIAS), 13), 0x7C00)
    # Adding a half leaves the count of float16's smallest steps in the low bits.
    subnormal = (size + 0.5).view(torch.int32) & 0x7FF
    magnitude = where(value.is_nan(), 0x7E00, where(size < 2.0**-14, subnormal, normal))
    return (magnitude | (value.view(torch.int32) >> 16 & 0x8000)).to(torch.int16)


def rounded(value: Value, dtype: torch.dtype) -> Value:
    """`value` as it would read back after being stored as `dtype`."""
    return widen(narrow(value, dtype), dtype)


def _round_off(value: Value, bits: int) -> Value:
    word = value.view(torch.int32)
    return (word + ((1 << bits - 1) - 1) + (word >> bits & 1)) >> bits
