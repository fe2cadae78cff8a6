"""For each operator, a function from sizes and options to a trial on random data."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from braze import ops
from braze.conformance.data import Data
from braze.conformance.runner import Trial
from braze.runtime.arithmetic import cdiv

F32 = torch.float32
# The reference does not quantise inputs. Doing so costs each about 0.8% of their typical size.
_INPUT_QUANTIZATION = 0.03
# The largest error of a weight, over the largest weight, for normally distributed ones.
_WEIGHT_QUANTIZATION = {"none": 0.0, "int8": 0.02, "int4": 0.2}


def linear(
    data: Data,
    rows: int,
    depth: int,
    columns: int,
    weights: str = "tensor",
    dtype: torch.dtype = F32,
    weight_dtype: torch.dtype = F32,
    bias: bool = False,
    norm: bool = False,
    activation: str | None = None,
    gated: bool = False,
    residual: bool = False,
) -> Trial:
    """`weights` is a packed format, "tensor", or "transposed" for a view of an [in, out] matrix."""
    x = data.normal(rows, depth, dtype=dtype)
    height, scale = columns * (1 + gated), max(depth, 1) ** -0.5
    weight: Tensor | ops.PackedWeight
    if weights == "transposed":
        weight = data.normal(depth, height, dtype=weight_dtype, scale=scale).T
    else:
        weight = data.normal(height, depth, dtype=weight_dtype, scale=scale)
    if weights in ("none", "int8", "int4"):
        weight = ops.pack_weight(weight, weights, gated=gated)
    options: dict[str, Any] = {
        "bias": data.normal(height, dtype=weight_dtype) if bias else None,
        "norm": ops.RmsNorm(data.normal(depth, dtype=weight_dtype), 1e-3) if norm else None,
        "residual": data.normal(rows, columns, dtype=dtype) if residual else None,
    }
    return Trial(
        lambda: ops.linear(x, weight, activation=activation, gated=gated, **options),
        _INPUT_QUANTIZATION * (1 + gated) if weights in ("int8", "int4") else 0.0,
    )


def pack_weight(
    data: Data,
    rows: int,
    depth: int,
    format: str,
    dtype: torch.dtype = F32,
    gated: bool = False,
) -> Trial:
    """Backends may round differently, so each side's error counts."""
    weight = data.normal(rows * (1 + gated), depth, dtype=dtype)
    slack = _WEIGHT_QUANTIZATION[format] * 2**0.5
    return Trial(lambda: ops.pack_weight(weight, format, gated=gated).unpack(), slack)


def embedding(
    data: Data,
    count: int,
    rows: int,
    width: int,
    format: str | None = None,
    dtype: torch.dtype = F32,
    index_dtype: torch.dtype = torch.int64,
) -> Trial:
    ids, matrix = data.below(rows, count, dtype=index_dtype), data.normal(rows, width, dtype=dtype)
    table = matrix if format is None else ops.pack_weight(matrix, format)
    return Trial(lambda: ops.embedding(ids, table))


def norm(
    data: Data,
    rows: int,
    width: int,
    centred: bool,
    dtype: torch.dtype = F32,
    affine: bool = True,
    residual: bool = False,
) -> Trial:
    x = data.normal(rows, width, dtype=dtype, scale=3).add_(1)
    gain, bias = (data.normal(width) if affine else None for _ in range(2))
    added: Any = data.normal(rows, width, dtype=dtype) if residual else None
    if centred:
        return Trial(lambda: ops.layer_norm(x, gain, bias, 1e-2, residual=added))
    return Trial(lambda: ops.rms_norm(x, gain, 1e-2, residual=added))


def rotary(
    data: Data,
    tokens: int,
    heads: int,
    size: int,
    pairs: int,
    interleaved: bool = False,
    dtype: torch.dtype = F32,
) -> Trial:
    x, positions = data.normal(tokens, heads, size, dtype=dtype), data.below(50, tokens)
    cos, sin = data.normal(50, pairs), data.normal(50, pairs)
    return Trial(lambda: ops.rotary(x, positions, cos, sin, interleaved=interleaved))


def write_kv(
    data: Data,
    tokens: int,
    heads: int,
    size: int,
    value_size: int | None,
    page_size: int = 16,
    cache_dtype: torch.dtype = torch.float16,
) -> Trial:
    key, value = data.normal(tokens, heads, size), data.normal(tokens, heads, value_size or 0)
    pages = tokens // page_size + 2
    chosen = data.shuffled(pages * page_size)[:tokens]
    chosen[2::5] = -1
    slots = data.place(chosen)

    def run() -> tuple[Tensor, Tensor]:
        keys = key.new_ones((pages, heads, size, page_size), dtype=cache_dtype)
        values = key.new_ones((pages, heads, page_size, value.shape[2]), dtype=cache_dtype)
        if value_size is None:
            ops.write_kv(key, None, keys, None, slots)
        else:
            ops.write_kv(key, value, keys, values, slots)
        return keys.float(), values.float()

    return Trial(run)


def paged_attention(
    data: Data,
    lengths: Sequence[tuple[int, int]],
    key_heads: int,
    group: int,
    size: int,
    value_size: int | None = None,
    page_size: int = 16,
    dtype: torch.dtype = F32,
    cache_dtype: torch.dtype = torch.float16,
    latent: bool = False,
    sinks: bool = False,
    **scoring: Any,
) -> Trial:
    """`lengths` holds each sequence's queries and keys. Unused slots and entries are poisoned."""
    value_size = value_size or size
    page_counts = [-(-keys // page_size) for _, keys in lengths]
    pages = sum(page_counts) + 1
    table = torch.full((len(lengths), max(page_counts, default=0) + 1), -7, dtype=torch.int32)
    keys = torch.full((pages, key_heads, size, page_size), torch.nan, dtype=cache_dtype)
    values = torch.full((pages, key_heads, page_size, value_size), torch.nan, dtype=cache_dtype)
    owned = data.shuffled(pages)[1:].split_with_sizes(page_counts)
    for row, own, (_, length) in zip(table, owned, lengths, strict=True):
        row[: len(own)] = own
        page, offset = own.repeat_interleave(page_size)[:length], torch.arange(length) % page_size
        keys[page, :, :, offset] = data.normal(length, key_heads, size, dtype=cache_dtype).cpu()
        values[page, :, offset] = data.normal(
            length, key_heads, value_size, dtype=cache_dtype
        ).cpu()

    starts = [0, *accumulate(queries for queries, _ in lengths)]
    arguments = (
        data.normal(starts[-1], key_heads * group, size, dtype=dtype, scale=2),
        keys.to(data.device),
        None if latent else values.to(data.device),
        data.place(table),
        data.integers(starts),
        data.integers([length for _, length in lengths]),
    )
    if latent:
        scoring["value_size"] = value_size
    if sinks:
        scoring["sinks"] = data.normal(key_heads * group, dtype=dtype, scale=5)
    return Trial(lambda: ops.paged_attention(*arguments, **scoring))


def varlen_attention(
    data: Data,
    lengths: Sequence[tuple[int, int]],
    key_heads: int,
    group: int,
    size: int,
    value_size: int | None = None,
    dtype: torch.dtype = F32,
    sinks: bool = False,
    **scoring: Any,
) -> Trial:
    query_starts = [0, *accumulate(queries for queries, _ in lengths)]
    key_starts = [0, *accumulate(keys for _, keys in lengths)]
    arguments = (
        data.normal(query_starts[-1], key_heads * group, size, dtype=dtype, scale=2),
        data.normal(key_starts[-1], key_heads, size, dtype=dtype),
        data.normal(key_starts[-1], key_heads, value_size or size, dtype=dtype),
        data.integers(query_starts),
        data.integers(key_starts),
    )
    if sinks:
        scoring["sinks"] = data.normal(key_heads * group, dtype=dtype, scale=5)
    return Trial(lambda: ops.varlen_attention(*arguments, **scoring))


def sample(
    data: Data,
    rows: int,
    vocabulary: int,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    masked: bool = False,
    dtype: torch.dtype = F32,
) -> Trial:
    logits = data.normal(rows, vocabulary, dtype=dtype, scale=3)
    options = [data.place(torch.full((rows,), each)) for each in (temperature, top_k, top_p, min_p)]
    heat, count, share, floor = options
    uniform = data.uniform(rows)
    words = torch.arange(rows)[:, None] * 977 + torch.arange(1, cdiv(vocabulary, 32) + 1)
    allowed = data.place((words * 2654435761).int()) if masked else None  # scrambled bits
    return Trial(lambda: ops.sample(logits, heat, count, share, floor, uniform, allowed=allowed))
