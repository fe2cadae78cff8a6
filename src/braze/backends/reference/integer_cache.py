"""Writing and reading an integer KV cache, whose format `braze.backends.base.kv_codes` gives."""

import math

import torch
from torch import Tensor

from braze.backends.base import kv_codes
from braze.backends.base.kv_codes import GROUP


def write(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    pages: Tensor,
    offsets: Tensor,
) -> None:
    """Store `key` and `value` [tokens, heads, size], each token at its offset in its page."""
    groups, tokens = offsets // GROUP, offsets % GROUP
    codes, scales = _key_views(key_cache)
    rounded, scales[pages, :, groups, tokens] = _quantize(key, key_cache.dtype)
    codes[pages, :, groups, tokens] = torch.unflatten(rounded, -1, codes.shape[-2:])
    codes, scales = _value_views(value_cache)
    rounded, scales[pages, :, groups, tokens] = _quantize(value, value_cache.dtype)
    codes[pages, :, groups, tokens // 4, tokens % 4] = rounded


def read(key_cache: Tensor, value_cache: Tensor) -> tuple[Tensor, Tensor]:
    """The float32 keys and values [tokens, heads, size] of all the pages, in order."""
    codes, scales = _key_views(key_cache)
    keys = codes.flatten(4) * scales[..., None]
    codes, scales = _value_views(value_cache)
    values = codes.flatten(3, 4) * scales[..., None]
    keys, values = (_rotate(each.movedim(1, 3).flatten(0, 2)) for each in (keys, values))
    return keys, values


def _groups(cache: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Views of the codes and of the scales, as [pages, heads, groups, ...]."""
    width = GROUP * (size + kv_codes.scale_room(cache.dtype))
    groups = torch.unflatten(cache.flatten(2), 2, (-1, width))
    return groups[..., : GROUP * size], groups[..., GROUP * size :].view(torch.float32)


def _key_views(cache: Tensor) -> tuple[Tensor, Tensor]:
    """The codes are [pages, heads, groups, token, word, component of the word]."""
    codes, scales = _groups(cache, kv_codes.head_size(cache, 2))
    return torch.unflatten(codes, 3, (-1, GROUP, 4 // cache.itemsize)).transpose(3, 4), scales


def _value_views(cache: Tensor) -> tuple[Tensor, Tensor]:
    """The codes are [pages, heads, groups, word, token of the word, component]."""
    codes, scales = _groups(cache, kv_codes.head_size(cache, 3))
    return torch.unflatten(codes, 3, (4, -1, 4)).transpose(4, 5), scales


def _rotate(heads: Tensor) -> Tensor:
    """In sums and differences, which autocast leaves alone."""
    block = kv_codes.rotation_block(heads.shape[-1])
    for distance in (block >> shift for shift in range(1, block.bit_length())):
        first, second = torch.unflatten(heads, -1, (-1, 2, distance)).unbind(-2)
        heads = torch.stack((first + second, first - second), -2).flatten(-3)
    return heads * math.pow(block, -0.5)


def _quantize(heads: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    rotated = _rotate(heads.detach().float())
    peaks = rotated.abs().amax(-1)
    scales = peaks / kv_codes.largest_code(dtype, heads.shape[-1])
    scales = scales.clamp(min=kv_codes.SMALLEST_SCALE) + peaks * 0
    return (rotated / scales[..., None]).round().nan_to_num().to(dtype), scales
