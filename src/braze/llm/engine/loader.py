"""Builds an engine from a model's files, sized to the memory that is free."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from braze import settings
from braze.errors import warn_once
from braze.llm.cache.manager import CacheManager
from braze.llm.cache.sizing import Capacity, cache_size, fit_context, new_manager
from braze.llm.cache.spec import CacheSize, Retention
from braze.llm.cache.storage import page_bytes
from braze.llm.engine.loop import Engine, LocalEngine
from braze.llm.engine.runner import Network, Runner
from braze.llm.engine.scheduler import Scheduler
from braze.llm.engine.speculation.drafter import Drafter
from braze.llm.engine.speculation.speculator import Speculator
from braze.llm.engine.warm_up import warm_up
from braze.llm.images import Vision
from braze.llm.layers.loader import WeightLoader
from braze.llm.layers.packed import Built, build_cached
from braze.llm.models import Model
from braze.llm.progress import progress_bar
from braze.llm.sources.config import ModelConfig
from braze.llm.sources.source import Source


class Loaded(NamedTuple):
    engine: Engine
    max_model_len: int
    weight_bytes: int
    vision: Vision | None
    quantization: str  # in use: a format's name, or the file's own scheme


class LoadedDrafter(NamedTuple):
    target: Network  # as the drafter needs it run
    pools: Mapping[Retention, int]  # the bytes that it adds to a page of each
    start: Callable[[CacheSize, int, CacheManager], Drafter]  # given the context, and the target's


DrafterLoader = Callable[[Model, int], LoadedDrafter]
"""Takes the target and its context."""


class Speculation(NamedTuple):
    longest_draft: int
    token_bytes: Callable[[int], bytes]
    load_drafter: DrafterLoader | None = None

    def start(self, cache: CacheManager, drafter: Drafter | None = None) -> Speculator:
        return Speculator(cache, self.longest_draft, self.token_bytes, drafter)


def load(
    source: Source,
    family: type[Model],
    config: ModelConfig,
    device: torch.device,
    capacity: Capacity,
    context: int,
    speculation: Speculation | None,
) -> Loaded:
    """The whole model, in this process."""
    model, vision, quantization = load_weights(
        source,
        config,
        device,
        lambda weights: family(config, weights, context),
        family.ignored_weights(config),
        partial(family.load_vision, config),
    )
    pools = page_bytes(model.cache_specs)
    load_drafter = speculation.load_drafter if speculation else None
    drafter = load_drafter(model, context) if load_drafter else None
    engine, context = start_engine(
        drafter.target if drafter else model,
        *(pools, config.vocab_size, device, capacity, context),
        speculation=speculation,
        drafter=drafter,
    )
    return Loaded(engine, context, model.weight_bytes, vision, quantization)


def load_weights(
    source: Source,
    config: ModelConfig,
    device: torch.device,
    build: Callable[[WeightLoader], Built],
    ignored: tuple[str, ...] = (),
    load_vision: Callable[[WeightLoader], Vision | None] = lambda _: None,
) -> tuple[Built, Vision | None, str]:
    """What `build` makes of the weights, any vision tower, and the quantisation in use."""
    checkpoint = source.checkpoint(ignored)
    quantization = settings.current().quantization
    total = sum(count for count, _ in checkpoint.sizes().values())
    with progress_bar("Loading", total) as advance:
        loader = partial(WeightLoader, checkpoint, quantization, device, on_read=advance)
        weights = loader()
        weights.check_fits(config)
        vision, fields = load_vision(weights), source.config_fields()
        model = build_cached(
            lambda packed: build(loader(packed)), checkpoint, fields, weights.format, device
        )
    warn_of_unread(source.path, checkpoint.unread)
    return model, vision, weights.quantization


def start_engine(
    model: Network,
    pools: Mapping[Retention, int],
    vocab_size: int,
    device: torch.device,
    capacity: Capacity,
    context: int,
    scheduler: type[Scheduler] = Scheduler,
    *,
    speculation: Speculation | None = None,
    drafter: LoadedDrafter | None = None,
    takes_adapters: bool = True,
) -> tuple[Engine, int]:
    """With the context that memory allows. `pools` has the bytes of a page in each."""
    size = cache_size(
        Counter(pools) + Counter(drafter and drafter.pools), device, context, capacity
    )
    context = fit_context(context, size.tokens)
    pages = {each: each.pool_size(size) for each in pools}
    runner = Runner(model, pages, context, vocab_size, device)
    warm_up(runner, with_adapters=takes_adapters and bool(runner.layer_shapes))
    cache, speculator = new_manager(pools, size, device, capacity), None
    if speculation:
        speculator = speculation.start(
            cache, drafter.start(size, context, cache) if drafter else None
        )
    engine = LocalEngine(runner, scheduler(cache, speculator=speculator))
    if not takes_adapters:
        engine.layer_shapes = {}
    return engine, context


def warn_of_unread(path: Path, names: set[str]) -> None:
    if names:
        warn_once(f"config.json leaves {len(names)} tensors in {path} unused, such as {min(names)}")
