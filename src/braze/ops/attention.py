"""Attention over packed sequences and over a paged KV cache.

Both take queries as [tokens, heads, size], with sequence `s` in rows `cu_seqlens_q[s]` up to
`cu_seqlens_q[s + 1]`. The number of heads is a multiple of the number of key heads. A sequence's
last query lines up with its last key. A `window` of `w` keeps the keys less than `w` positions
away, and `soft_cap` turns a score into `soft_cap * tanh(score / soft_cap)`. A query that sees no
key gives zeros. `sinks` [heads] are scores that join each head's softmax as they are, and whose
value is zero.
"""

from itertools import pairwise

import torch
from torch import Tensor

from braze import settings
from braze.backends.base import calls, kv_codes
from braze.errors import ArgumentError, ArgumentTypeError
from braze.ops import checks, dispatch, layout, selection

PAGE_MULTIPLE = 16
"""Keys are scored a vector at a time, and the widest vector has this many lanes."""


def write_kv(
    key: Tensor,
    value: Tensor | None,
    key_cache: Tensor,
    value_cache: Tensor | None,
    slots: Tensor,
) -> None:
    """Store `key` and `value` [tokens, heads, size] in the caches.

    The caches are [pages, heads, size, page_size] for keys, so that a vector holds one component
    of many keys, and [pages, heads, page_size, size] for values. A token's slot is
    `page * page_size + offset`, or -1 to skip it. Latents have keys only: give None for `value`
    and `value_cache`.

    A key's component beyond the cache's range is stored as NaN, which reaches the result of every
    query that sees it. Infinity could instead score -inf, and drop the key unnoticed.

    An integer cache has int16 or int8 keys and int8 values, in an order of its own. Each head holds
    a scale of 4 bytes too, so the cache's `size` is larger by 2 for int16, and by 4 for int8.
    """
    size = _check_caches(key_cache, value_cache)
    pages, heads, _, page_size = key_cache.shape
    checks.floats("key", key, ("tokens", heads, size))
    if value is None and value_cache is None:
        value, value_cache = key[..., :0], key_cache.new_empty((pages, heads, page_size, 0))
    elif value is None or value_cache is None:
        raise ArgumentTypeError("value and value_cache must both be tensors, or both be None")
    checks.floats("value", value, (len(key), heads, kv_codes.head_size(value_cache, 3)))
    checks.indices("slots", slots, (len(key),))
    checks.within("slots", slots, -1, pages * page_size - 1)
    used = [slot for slot in slots.tolist() if slot >= 0] if checks.may_read(slots) else []
    if len(set(used)) < len(used):
        raise ArgumentError("slots names the same slot for two tokens")
    key, value, slots = map(layout.dense, (key, value, slots))
    dispatch.run(calls.WriteKv(key, value, key_cache, value_cache, slots), [])
    torch.autograd.graph.increment_version((key_cache, value_cache))


def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor | None,
    page_table: Tensor,
    cu_seqlens_q: Tensor,
    context_lengths: Tensor,
    *,
    scale: float | None = None,
    causal: bool = True,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
    value_size: int | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Attend over caches that `write_kv` filled, for any mix of prefill and decode.

    Sequence `s` has `context_lengths[s]` keys, its new tokens included, on the pages listed in
    `page_table[s]`. Entries past its last page are ignored, and those before the `window` of all
    its queries may name any page.

    For latent attention (MLA), `value_cache` is None, and each value is the first `value_size`
    components of its key.
    """
    size = _check_caches(key_cache, value_cache)
    pages, key_heads, _, page_size = key_cache.shape
    _check_query(query, key_heads, size, sinks)
    value_size = _value_size(size, value_cache, value_size)
    checks.indices("page_table", page_table, ("sequences", "pages"))
    sequences, table_width = page_table.shape
    _check_starts("cu_seqlens_q", cu_seqlens_q, sequences + 1, len(query))
    checks.indices("context_lengths", context_lengths, (sequences,))
    checks.within("context_lengths", context_lengths, 0, table_width * page_size)
    if checks.may_read(page_table):
        first_keys = torch.arange(table_width, device=page_table.device) * page_size
        in_use = first_keys < context_lengths.to(page_table.device)[:, None]
        checks.within("page_table", page_table[in_use], 0, pages - 1)

    call = calls.PagedAttention(
        layout.dense(query),
        key_cache,
        value_cache,
        layout.dense(page_table),
        layout.dense(cu_seqlens_q),
        layout.dense(context_lengths),
        _scoring(size, scale, causal, window, soft_cap),
        value_size,
        layout.optional(sinks),
    )
    shape = (*query.shape[:2], value_size)
    return dispatch.run(call, [dispatch.Output("out", out, shape, query.dtype, shape)])[0]


def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
    low_precision: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Attend over `key` and `value` [tokens, heads, size], packed as `cu_seqlens_k` says.

    `low_precision` lets a backend round queries and keys to 16 bits, and values and softmax weights
    to 8, if that is faster on its device. A result then has an error of about 1%.
    """
    checks.floats("key", key, ("tokens", "heads", "size"))
    checks.floats("value", value, (*key.shape[:2], "size"))
    _check_query(query, key.shape[1], key.shape[2], sinks)
    _check_starts("cu_seqlens_q", cu_seqlens_q, "sequences + 1", len(query))
    _check_starts("cu_seqlens_k", cu_seqlens_k, len(cu_seqlens_q), len(key))

    scoring = _scoring(key.shape[2], scale, causal, window, soft_cap)
    query, key, value = map(layout.dense, (query, key, value))
    starts = layout.dense(cu_seqlens_q), layout.dense(cu_seqlens_k)
    sinks = layout.optional(sinks)
    call = calls.VarlenAttention(query, key, value, *starts, scoring, sinks, bool(low_precision))
    shape = (*query.shape[:2], value.shape[2])
    return dispatch.run(call, [dispatch.Output("out", out, shape, query.dtype, shape)])[0]


def fast_key_codes(device: torch.device) -> tuple[torch.dtype, ...]:
    """The dtypes of keys in an integer cache that beat float16 on `device`, the fastest first."""
    backend, overlay = selection.choose(settings.current().backend, device)
    has_own = overlay is not None and calls.PagedAttention in overlay.plugin.kernels
    return () if has_own else backend.fast_key_codes()


def _check_caches(key_cache: Tensor, value_cache: Tensor | None) -> int:
    """Returns the size of a key."""
    dtypes = checks.FLOATS if value_cache is None else checks.FLOATS + kv_codes.KEY_DTYPES
    checks.tensor("key_cache", key_cache, dtypes, ("pages", "heads", "size", "page_size"))
    pages, heads, _, page_size = key_cache.shape
    caches = {"key_cache": key_cache}
    if value_cache is not None:
        of_values = checks.FLOATS if key_cache.is_floating_point() else (torch.int8,)
        checks.tensor("value_cache", value_cache, of_values, (pages, heads, page_size, "size"))
        caches["value_cache"] = value_cache
    if not page_size or page_size % PAGE_MULTIPLE:
        raise ArgumentError(
            f"the caches' page size is {page_size}; it must be a multiple of {PAGE_MULTIPLE}"
        )
    for dimension, (name, cache) in enumerate(caches.items(), start=2):
        if not cache[:1, :1].is_contiguous() or layout.repeats_elements(cache):
            raise ArgumentError(
                f"{name} has strides {list(cache.stride())}; each head of a page must be "
                "contiguous, and apart from the others"
            )
        if not cache.is_floating_point():
            _check_codes(name, cache, dimension)
    return kv_codes.head_size(key_cache, 2)


def _check_codes(name: str, cache: Tensor, dimension: int) -> None:
    room = kv_codes.scale_room(cache.dtype)
    if not kv_codes.can_hold(kv_codes.head_size(cache, dimension)):
        raise ArgumentError(
            f"{name} has a size of {cache.shape[dimension]}; in {cache.dtype} it must be a head "
            f"size that is a multiple of {kv_codes.GROUP}, plus {room} for the scale"
        )
    if any(each % room for each in (cache.storage_offset(), *cache.stride()[:2])):
        raise ArgumentError(f"each head of a page of {name} must start at a multiple of 4 bytes")


def _value_size(key_size: int, value_cache: Tensor | None, given: int | None) -> int:
    if value_cache is not None and given is None:
        return kv_codes.head_size(value_cache, 3)
    if value_cache is not None or given is None:
        raise ArgumentTypeError("give either a value_cache, or None and a value_size")
    checks.count("value_size", given, low=1)
    if given > key_size:
        raise ArgumentError(f"value_size is {given}, but keys have only {key_size} components")
    return given


def _check_query(query: Tensor, key_heads: int, size: int, sinks: Tensor | None) -> None:
    checks.floats("query", query, ("tokens", "heads", size))
    if sinks is not None:
        checks.floats("sinks", sinks, (query.shape[1],))
    if not size:
        raise ArgumentError("query and keys must have a head size of at least 1")
    if not key_heads or query.shape[1] % key_heads:
        raise ArgumentError(
            f"query has {query.shape[1]} heads, which is not a multiple of the keys' {key_heads}"
        )


def _check_starts(name: str, starts: Tensor, length: int | str, rows: int) -> None:
    checks.indices(name, starts, (length,))
    if not checks.may_read(starts):
        return
    offsets = starts.tolist()
    if offsets[:1] != [0] or offsets[-1] != rows:
        ends = f"{offsets[0]} to {offsets[-1]}" if offsets else "nothing"
        raise ArgumentError(f"{name} must run from 0 to the {rows} rows, but spans {ends}")
    for before, after in pairwise(offsets):
        if after < before:
            raise ArgumentError(f"{name} must not decrease, but {after} follows {before}")


def _scoring(
    size: int, scale: float | None, causal: bool, window: int | None, soft_cap: float | None
) -> calls.Scoring:
    if scale is not None:
        checks.number("scale", scale)
    if window is not None:
        if not isinstance(window, int):
            raise ArgumentTypeError(f"window must be an int, not {type(window).__name__}")
        checks.number("window", window, low=1)
    if soft_cap is not None:
        checks.number("soft_cap", soft_cap)
        if soft_cap <= 0:
            raise ArgumentError(f"soft_cap is {soft_cap}; it must be above 0, or None for no cap")
    return calls.Scoring(
        scale=size**-0.5 if scale is None else float(scale),
        causal=bool(causal),
        # No sequence is this long, and kernels can add positions to it without overflow.
        window=None if window is None else min(window, 2**30),
        soft_cap=None if soft_cap is None else float(soft_cap),
    )
