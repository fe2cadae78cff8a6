"""Storing and loading an integer KV cache, whose format `braze.backends.base.kv_codes` gives."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from braze.backends.base import calls, kv_codes
from braze.backends.triton.kernels.common import dot, narrow, tile_indices
from braze.backends.triton.launch import heads, kernel
from braze.backends.triton.target import Target, power_of_two, tiles

_GROUP = tl.constexpr(kv_codes.GROUP)
_SMALLEST_SCALE = tl.constexpr(kv_codes.SMALLEST_SCALE)


@triton.jit
def rotate(x, SIZE: tl.constexpr):
    """Each head of `x` [rows, dims] times the Hadamard matrix, which is its own inverse."""
    BLOCK: tl.constexpr = 64 if SIZE % 64 == 0 else 32 if SIZE % 32 == 0 else 16
    places = tl.arange(0, BLOCK)
    parity = places[:, None] & places[None, :]
    parity ^= parity >> 4
    parity ^= parity >> 2
    parity ^= parity >> 1
    signs = narrow(tl.where(parity & 1 == 1, -1.0, 1.0), tl.bfloat16)
    blocks = tl.reshape(x.to(tl.float32), (x.numel // BLOCK, BLOCK))
    rotated = dot(blocks, signs, tl.full(blocks.shape, 0, tl.float32), "ieee")
    return tl.reshape(rotated, x.shape) * BLOCK**-0.5


@triton.jit
def _locate(cache, head, pages, slots, dims, SIZE: tl.constexpr, IS_KEY: tl.constexpr):
    """Pointers to some tokens' codes [tokens, dims], and to their scales."""
    PER_WORD: tl.constexpr = 32 // cache.data.dtype.element_ty.primitive_bitwidth
    groups = cache.data + pages * cache.stride + head * cache.head_stride
    groups += slots // _GROUP * (_GROUP * (SIZE + PER_WORD))
    tokens = slots % _GROUP
    if IS_KEY:
        starts, steps = tokens * PER_WORD, dims // PER_WORD * _GROUP * PER_WORD + dims % PER_WORD
    else:
        starts, steps = tokens // 4 * (4 * SIZE) + tokens % 4, dims * 4
    scales = (groups + _GROUP * SIZE).to(tl.pointer_type(tl.float32)) + tokens
    return (groups + starts)[:, None] + steps[None, :], scales


@triton.jit
def load_rotated(
    cache, head, pages, slots, is_seen, dims, SIZE: tl.constexpr, IS_KEY: tl.constexpr
):
    """Keys or values [tokens, dims] in float32, still rotated."""
    codes, scales = _locate(cache, head, pages, slots, dims, SIZE, IS_KEY)
    codes = tl.load(codes, is_seen[:, None] & (dims < SIZE)[None, :], other=0)
    return codes.to(tl.float32) * tl.load(scales, is_seen, other=0)[:, None]


@kernel
def write_codes(
    x,
    cache,
    slots,
    n_heads,
    n_slots,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    IS_KEY: tl.constexpr,
    LARGEST: tl.constexpr,
    ROWS: tl.constexpr,
    DIMS: tl.constexpr,
):
    places, dims = tile_indices(tl.program_id(0), ROWS), tl.arange(0, DIMS)
    tokens, head = places // HEADS, places % HEADS
    slot = tl.load(slots + tokens, places < n_heads, other=-1).to(tl.int64)
    is_kept = (slot >= 0) & (slot < n_slots)
    mask = is_kept[:, None] & (dims < SIZE)[None, :]
    pointers = (x.data + tokens * x.stride + head * x.head_stride)[:, None] + dims[None, :]
    rotated = rotate(tl.load(pointers, mask, other=0), SIZE)
    scale = tl.maximum(tl.max(tl.abs(rotated), 1) / LARGEST, _SMALLEST_SCALE)
    scale += tl.sum(rotated * 0.0, 1)  # NaN, if any component is not finite.
    codes, scales = _locate(cache, head, slot // PAGE, slot % PAGE, dims, SIZE, IS_KEY)
    rounded = tl.floor(rotated / scale[:, None] + 0.5)
    tl.store(codes, tl.where(rounded == rounded, rounded, 0).to(codes.dtype.element_ty), mask)
    tl.store(scales, scale, is_kept)


def launch_write(call: calls.WriteKv, outs: Sequence[Tensor], target: Target) -> None:
    pages, count, _, page_size = call.key_cache.shape
    rows = 1024 if target.large_tiles else 16
    sides = (call.key, call.key_cache, True), (call.value, call.value_cache, False)
    for x, cache, is_key in sides:
        size = x.shape[2]
        write_codes(
            (tiles(len(x) * count, rows),),
            *(heads(x), heads(cache), call.slots, len(x) * count, pages * page_size),
            HEADS=count,
            SIZE=size,
            PAGE=page_size,
            IS_KEY=is_key,
            LARGEST=kv_codes.largest_code(cache.dtype, size),
            ROWS=rows,
            DIMS=power_of_two(size),
            num_warps=target.warps(128),
        )
