"""How large a cache to make, from what the caller asked for and the memory that is free."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch

from braze import settings
from braze.errors import ArgumentError, OutOfMemoryError, warn_once
from braze.llm.cache.manager import CacheManager
from braze.llm.cache.spec import PAGE_SIZE, Retention
from braze.llm.limits import MAX_STEP_SEQUENCES
from braze.llm.sources.config import ModelConfig
from braze.runtime.arithmetic import cdiv
from braze.runtime.devices import free_bytes

_DEFAULT_CACHE_TOKENS = 2**17
_DEFAULT_PREFIX_TOKENS = 2**13


class Capacity(NamedTuple):
    """What the caller asked of the KV cache."""

    max_model_len: int | None
    kv_cache_tokens: int | None
    prefix_caching: bool


def context_length(config: ModelConfig, capacity: Capacity) -> int:
    """The cache must hold any one sequence, or that sequence could never finish."""
    max_model_len, kv_cache_tokens, _ = capacity
    longest, rope = config.max_position_embeddings, config.rope
    if rope.rope_type == "yarn":  # Its users add it to a config without raising the maximum.
        longest = max(longest, int(rope.original_max_position_embeddings * rope.factor))
    if max_model_len is None:
        return min(longest, kv_cache_tokens or longest)
    if max_model_len > longest:
        raise ArgumentError(f"max_model_len is {max_model_len}, but the model's limit is {longest}")
    if kv_cache_tokens is not None and kv_cache_tokens < max_model_len:
        raise ArgumentError(
            f"kv_cache_tokens ({kv_cache_tokens}) must be at least max_model_len ({max_model_len})"
        )
    return max_model_len


def cache_tokens(
    page_bytes: Mapping[Retention, int],
    device: torch.device,
    context: int,
    capacity: Capacity,
    tenants: int = 1,
) -> int:
    """The cache's size in whole pages' tokens, for one of `tenants` that share the device."""

    def cost(pages: int) -> int:
        return sum(each.pool_size(pages * PAGE_SIZE) * size for each, size in page_bytes.items())

    max_model_len, kv_cache_tokens, _ = capacity
    required, free = kv_cache_tokens or max_model_len or PAGE_SIZE, free_bytes(device) // tenants
    fewest = cdiv(required, PAGE_SIZE)
    if cost(fewest) > free:
        raise OutOfMemoryError(
            f"a KV cache of {required} tokens needs {cost(fewest) / 1e6:,.1f} MB, "
            f"but {device} has {free / 1e6:,.1f} MB free beside the weights"
        )
    if kv_cache_tokens:
        return fewest * PAGE_SIZE
    one = cdiv(context, PAGE_SIZE)
    wanted = max(one, min(one * MAX_STEP_SEQUENCES, _DEFAULT_CACHE_TOKENS // PAGE_SIZE))
    return max(fewest, bisect_right(range(1, wanted + 1), free // 2, key=cost)) * PAGE_SIZE


def fit_context(context: int, tokens: int) -> int:
    """The longest context that a cache of `tokens` allows."""
    if tokens < context:
        warn_once(f"free memory limits the context to {tokens} tokens; see kv_cache_tokens")
    return min(context, tokens)


def new_manager(
    retentions: Iterable[Retention], tokens: int, device: torch.device, capacity: Capacity
) -> CacheManager:
    # A host's memory is committed as it is touched, so idle prefixes do not fill a default cache.
    is_paid_for = capacity.kv_cache_tokens is not None or device.type != "cpu"
    kept = (tokens if is_paid_for else _DEFAULT_PREFIX_TOKENS) if capacity.prefix_caching else 0
    return CacheManager(retentions, tokens, cached_tokens=kept, paged=settings.current().paged_kv)
