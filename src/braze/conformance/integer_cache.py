"""Trials and cases of attention on integer codes."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from braze import ops, settings
from braze.backends.base.kv_codes import scale_room
from braze.conformance import trials
from braze.conformance.data import Data
from braze.conformance.runner import Case, Trial, variants_of
from braze.runtime.arithmetic import cdiv

# The reference rounds neither queries nor softmax weights, and with no cache it rounds nothing.
_ROUNDING = 0.03


def integer_cache(
    data: Data,
    lengths: Sequence[tuple[int, int]],
    key_heads: int,
    group: int,
    size: int,
    value_size: int | None = None,
    page_size: int = 32,
    key_dtype: torch.dtype = torch.int8,
    dtype: torch.dtype = torch.float32,
    sinks: bool = False,
    **scoring: Any,
) -> Trial:
    """Write each sequence's keys, and attend to them. Unused slots have scales of NaN.

    The reference reads the cache too, which holds every backend to one format.
    """
    value_size, counts = value_size or size, [cdiv(keys, page_size) for _, keys in lengths]
    pages = sum(counts) + 1
    table = torch.full((len(lengths), max(counts, default=0) + 1), -7, dtype=torch.int32)
    slots, owned = [torch.tensor([-1])], data.shuffled(pages)[1:].split_with_sizes(counts)
    for row, own, (_, length) in zip(table, owned, lengths, strict=True):
        row[: len(own)] = own
        slots.append((own[:, None] * page_size + torch.arange(page_size)).flatten()[:length])
    places = data.place(torch.cat(slots))
    key, value = (data.normal(len(places), key_heads, n, dtype=dtype) for n in (size, value_size))
    starts = [0, *accumulate(queries for queries, _ in lengths)]
    query = data.normal(starts[-1], key_heads * group, size, dtype=dtype)
    indices = data.place(table), data.integers(starts), data.integers([n for _, n in lengths])
    if sinks:
        scoring["sinks"] = data.normal(key_heads * group, dtype=dtype, scale=5)

    def run() -> tuple[Tensor, Tensor]:
        shape = pages, key_heads, size + scale_room(key_dtype), page_size
        keys = key.new_full(shape, -1, dtype=key_dtype)
        shape = pages, key_heads, page_size, value_size + scale_room(torch.int8)
        values = key.new_full(shape, -1, dtype=torch.int8)
        ops.write_kv(key, value, keys, values, places)
        attended = ops.paged_attention(query, keys, values, *indices, **scoring)
        with settings.override(backend="reference"):
            return attended, ops.paged_attention(query, keys, values, *indices, **scoring)

    return Trial(run, _ROUNDING)


def low_precision_attention(data: Data, **parameters: Any) -> Trial:
    trial = trials.varlen_attention(data, low_precision=True, **parameters)
    return trial._replace(slack=_ROUNDING)


def cases() -> Iterator[Case]:
    mixed = ((1, 1), (0, 9), (33, 290), (4, 0), (9, 5))
    shared = {"lengths": mixed, "key_heads": 2, "group": 3, "size": 16}
    yield from variants_of(
        integer_cache,
        {},
        {"lengths": ()},
        {"lengths": ((2, 1025),), "window": 600},
        {"window": 41, "scale": 0.3},
        {"key_dtype": torch.int16, "group": 1, "size": 128, "value_size": 80, "page_size": 48}
        | {"causal": False, "soft_cap": 2.5, "sinks": True, "dtype": torch.bfloat16},
        **shared,
    )
    yield from variants_of(low_precision_attention, {}, {"lengths": ()}, **shared)
