"""Builds an engine from a model folder, sized to the memory that is free."""

from pathlib import Path
from typing import NamedTuple

import torch

from braze import settings
from braze.errors import ArgumentError, OutOfMemoryError, warn_once
from braze.llm.engine import Engine, LocalEngine
from braze.llm.images import Vision
from braze.llm.kv_cache import PAGE_SIZE, bytes_per_token, pages_for
from braze.llm.models import read_config
from braze.llm.page_pool import PagePool
from braze.llm.progress import progress_bar
from braze.llm.runner import Runner
from braze.llm.scheduler import MAX_STEP_SEQUENCES, Scheduler
from braze.llm.sources.checkpoint import Checkpoint
from braze.llm.sources.config import ModelConfig
from braze.llm.text.tokenizer import Tokenizer
from braze.llm.text.tokenizer_files import TokenizerFiles
from braze.llm.weights import WeightLoader, check_fits
from braze.runtime.devices import free_bytes

_DEFAULT_CACHE_TOKENS = 2**17
_DEFAULT_PREFIX_TOKENS = 2**13


class Capacity(NamedTuple):
    """What the caller asked of the KV cache."""

    max_model_len: int | None
    kv_cache_tokens: int | None
    prefix_caching: bool


class Loaded(NamedTuple):
    engine: Engine
    tokenizer: Tokenizer
    config: ModelConfig
    max_model_len: int
    weight_bytes: int
    vision: Vision | None


def load(folder: Path, device: torch.device, capacity: Capacity) -> Loaded:
    """The whole model, in this process."""
    quantization = settings.current().quantization
    family, config = read_config(folder)
    context = context_length(config, capacity)
    checkpoint = Checkpoint(folder, family.unused_weights)
    check_fits(checkpoint, config.stacked_weights, quantization, device)
    tokenizer = Tokenizer(TokenizerFiles.from_folder(folder))

    total = sum(count for count, _ in checkpoint.sizes().values())
    with progress_bar("Loading", total) as advance:
        weights = WeightLoader(checkpoint, quantization, device, advance)
        vision = family.load_vision(config, weights)
        model = family(config, weights, context)
    warn_of_unread(folder, checkpoint.unread)

    tokens = cache_tokens(config, device, context, capacity)
    pages, context = fit_context(tokens, context)
    runner = Runner(model, pages, context, device)
    engine = LocalEngine(runner, new_scheduler(pages, device, capacity), tokenizer)
    return Loaded(engine, tokenizer, config, context, model.weight_bytes, vision)


def warn_of_unread(folder: Path, names: set[str]) -> None:
    if names:
        warn_once(
            f"config.json leaves {len(names)} tensors in {folder} unused, such as {min(names)}"
        )


def fit_context(tokens: int, context: int) -> tuple[int, int]:
    """The pages of a cache of `tokens`, and the longest context that it allows."""
    pages = pages_for(tokens)
    if pages * PAGE_SIZE < context:
        context = pages * PAGE_SIZE
        warn_once(f"free memory limits the context to {context} tokens; see kv_cache_tokens")
    return pages, context


def new_scheduler(pages: int, device: torch.device, capacity: Capacity) -> Scheduler:
    # A host's memory is committed as it is touched, so a default cache is not filled for this.
    is_paid_for = capacity.kv_cache_tokens is not None or device.type != "cpu"
    kept = pages if is_paid_for else pages_for(_DEFAULT_PREFIX_TOKENS)
    cached = kept if capacity.prefix_caching else 0
    return Scheduler(PagePool(pages, paged=settings.current().paged_kv, cached_pages=cached))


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
    config: ModelConfig, device: torch.device, context: int, capacity: Capacity, tenants: int = 1
) -> int:
    """How large a KV cache to make, for one of `tenants` that share the device's memory."""
    max_model_len, kv_cache_tokens, _ = capacity
    each, free = bytes_per_token(config), free_bytes(device) // tenants
    required = kv_cache_tokens or max_model_len or PAGE_SIZE
    if required * each > free:
        raise OutOfMemoryError(
            f"a KV cache of {required} tokens needs {required * each / 1e6:,.1f} MB, "
            f"but {device} has {free / 1e6:,.1f} MB free beside the weights"
        )
    if kv_cache_tokens:
        return kv_cache_tokens
    useful = pages_for(context) * PAGE_SIZE * MAX_STEP_SEQUENCES
    wanted = max(context, min(useful, _DEFAULT_CACHE_TOKENS))
    return max(required, min(wanted, free // 2 // each))
