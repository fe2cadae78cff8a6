"""How large a cache to make, from what the caller asked for and the memory that is free."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch

from braze import settings
from braze.errors import ArgumentError, OutOfMemoryError, warn_once
from braze.llm.cache.manager import CacheManager
from braze.llm.cache.spec import PAGE_SIZE, CacheSize, Retention
from braze.llm.limits import MAX_STEP_SEQUENCES
from braze.llm.sources.config import ModelConfig
from braze.runtime.arithmetic import cdiv
from braze.runtime.devices import free_bytes

_FEWEST_STATES = 4  # A step reads one state of a sequence, and may write another.
_WANTED_STATES = range(8, 8 * MAX_STEP_SEQUENCES + 1)  # Each sequence leaves a few snapshots.
_TOKENS_PER_STATE = 64


class Capacity(NamedTuple):
    """What the caller asked of the KV cache."""

    max_model_len: int | None
    kv_cache_tokens: int | None
    prefix_caching: bool


def context_length(config: ModelConfig, capacity: Capacity) -> int:
    longest, rope = config.max_position_embeddings, config.rope
    if rope.rope_type == "yarn":  # Its users add it to a config without raising the maximum.
        longest = max(longest, int(rope.original_max_position_embeddings * rope.factor))
    if capacity.max_model_len is None and rope.rope_type == "longrope":
        # Past this length, LongRoPE turns every position differently. The caller chooses that.
        longest = min(longest, rope.original_max_position_embeddings)
    return context_within(longest, capacity)


def context_within(longest: int, capacity: Capacity) -> int:
    """The cache must hold any one sequence, or that sequence could never finish."""
    max_model_len, kv_cache_tokens, _ = capacity
    if max_model_len is None:
        return min(longest, kv_cache_tokens or longest)
    if max_model_len > longest:
        raise ArgumentError(f"max_model_len is {max_model_len}, but the model's limit is {longest}")
    if kv_cache_tokens is not None and kv_cache_tokens < max_model_len:
        raise ArgumentError(
            f"kv_cache_tokens ({kv_cache_tokens}) must be at least max_model_len ({max_model_len})"
        )
    return max_model_len


def cache_size(
    page_bytes: Mapping[Retention, int],
    device: torch.device,
    context: int,
    capacity: Capacity,
    tenants: int = 1,
) -> CacheSize:
    """For one of `tenants` that share the device. By default, it takes up to half of what is free.

    A state is as large as the keys of 20 to 10,000 tokens, by the model. So states are counted
    apart from tokens, and get up to a third of that memory.
    """
    free = free_bytes(device) // tenants
    state_bytes = page_bytes.get(Retention(is_recurrent=True), 1)

    def size(pages: int) -> CacheSize:
        tokens = pages * PAGE_SIZE
        wanted = min(max(tokens // _TOKENS_PER_STATE, _WANTED_STATES[0]), _WANTED_STATES[-1])
        return CacheSize(tokens, max(min(wanted, free // 6 // state_bytes), _FEWEST_STATES))

    def cost(pages: int) -> int:
        return sum(each.pool_size(size(pages)) * nbytes for each, nbytes in page_bytes.items())

    required = capacity.kv_cache_tokens or capacity.max_model_len or PAGE_SIZE
    fewest = cdiv(required, PAGE_SIZE)
    if cost(fewest) > free:
        raise OutOfMemoryError(
            f"a KV cache of {required} tokens needs {cost(fewest) / 1e6:,.1f} MB, "
            f"but {device} has {free / 1e6:,.1f} MB free beside the weights; "
            "give a smaller kv_cache_tokens or max_model_len"
        )
    if capacity.kv_cache_tokens:
        return size(fewest)
    wanted = cdiv(context, PAGE_SIZE) * MAX_STEP_SEQUENCES
    return size(max(fewest, bisect_right(range(1, wanted + 1), free // 2, key=cost)))


def fit_context(context: int, tokens: int) -> int:
    """The longest context that a cache of `tokens` allows."""
    if tokens < context:
        warn_once(f"free memory limits the context to {tokens} tokens; see kv_cache_tokens")
    return min(context, tokens)


def new_manager(
    retentions: Iterable[Retention], size: CacheSize, device: torch.device, capacity: Capacity
) -> CacheManager:
    # A host's memory is committed as it is touched, and other programs may have taken it by then.
    is_paid_for = capacity.kv_cache_tokens is not None or device.type != "cpu"
    reserve = free_bytes(device) // 4
    return CacheManager(
        retentions,
        size,
        prefix_caching=capacity.prefix_caching,
        paged=settings.current().paged_kv,
        may_grow=lambda: is_paid_for or free_bytes(device) > reserve,
    )
