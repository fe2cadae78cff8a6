"""Builds an engine from a model's files, sized to the memory that is free."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from braze import settings
from braze.errors import warn_once
from braze.llm.cache.sizing import Capacity, cache_size, fit_context, new_manager
from braze.llm.cache.storage import page_bytes
from braze.llm.engine.loop import Engine, LocalEngine
from braze.llm.engine.runner import Runner
from braze.llm.engine.scheduler import Scheduler
from braze.llm.images import Vision
from braze.llm.layers.loader import WeightLoader
from braze.llm.layers.packed import PackedWeights, build_cached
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


def load(
    source: Source,
    family: type[Model],
    config: ModelConfig,
    device: torch.device,
    capacity: Capacity,
    context: int,
) -> Loaded:
    """The whole model, in this process."""
    checkpoint = source.checkpoint(family.ignored_weights(config))
    quantization = settings.current().quantization
    total = sum(count for count, _ in checkpoint.sizes().values())
    with progress_bar("Loading", total) as advance:
        loader = partial(WeightLoader, checkpoint, quantization, device, on_read=advance)
        weights = loader()
        weights.check_fits(config)
        vision = family.load_vision(config, weights)

        def build(packed: PackedWeights) -> Model:
            return family(config, loader(packed), context)

        model = build_cached(build, checkpoint, source.config_fields(), weights.format, device)
    warn_of_unread(source.path, checkpoint.unread)

    pools = page_bytes(model.cache_specs)
    size = cache_size(pools, device, context, capacity)
    context = fit_context(context, size.tokens)
    pages = {each: each.pool_size(size) for each in pools}
    runner = Runner(model, pages, context, config.vocab_size, device)
    engine = LocalEngine(runner, Scheduler(new_manager(pools, size, device, capacity)))
    return Loaded(engine, context, model.weight_bytes, vision, weights.quantization)


def warn_of_unread(path: Path, names: set[str]) -> None:
    if names:
        warn_once(f"config.json leaves {len(names)} tensors in {path} unused, such as {min(names)}")
