"""Builds an engine around a model's implementation in transformers."""

from pathlib import Path

import torch
import transformers

from braze import settings
from braze.errors import ArgumentError, warn_once
from braze.llm.cache.sizing import Capacity
from braze.llm.engine.loader import Loaded, Speculation, start_engine, warn_of_unread
from braze.llm.layers.loader import float_format, require_memory
from braze.llm.layers.packed import PackedWeights, build_cached
from braze.llm.models.transformers.checkpoint import ConvertedCheckpoint
from braze.llm.models.transformers.config import TransformersConfig, refusing
from braze.llm.models.transformers.model import TransformersModel
from braze.llm.models.transformers.own_cache import OwnCacheNetwork
from braze.llm.models.transformers.probe import Probe
from braze.llm.models.transformers.weights import Weights
from braze.llm.progress import progress_bar
from braze.runtime.cache import source_digest


def load_transformers(
    folder: Path,
    config: TransformersConfig,
    device: torch.device,
    capacity: Capacity,
    context: int,
    speculation: Speculation | None,
) -> Loaded:
    format = float_format(settings.current().quantization)
    with refusing("its weights cannot be converted"):
        checkpoint = ConvertedCheckpoint(folder, config.skeleton)
        weights = Weights(config.skeleton, checkpoint, format)
    require_memory(weights.bytes_needed, format.name, device)
    with progress_bar("Loading", weights.count) as advance:

        def build(packed: PackedWeights) -> TransformersModel:
            module = config.build()
            weights.load(module, device, packed, advance)
            return TransformersModel(module, device, config.vocab_size)

        code = transformers.__version__, source_digest("llm/models/transformers")
        origin = {"config": config.fields, "code": code}
        model = build_cached(build, checkpoint, origin, format, device, part="transformers")

    probe = Probe(model, str(folder))
    if (stable := probe.stable_length(context)) < context:
        change = f"the positions of {folder} are encoded anew, or run out, past {stable} tokens"
        if capacity.max_model_len is not None:
            raise ArgumentError(f"max_model_len is {context}, but {change}")
        warn_once(f"{change}, so its context ends there")
    network = probe.network(stable)
    warn_of_unread(folder, weights.unexpected)
    weights.warn_of_floats()
    if isinstance(network, OwnCacheNetwork):
        if speculation:
            raise ArgumentError(
                f"{folder} runs with its own cache, which cannot take back a draft; "
                "leave out speculative_config"
            )
        capacity = capacity._replace(prefix_caching=False)
    arguments = network.page_bytes, config.vocab_size, device, capacity
    engine, context = start_engine(network, *arguments, stable, speculation=speculation)
    return Loaded(engine, context, weights.bytes_read, None, format.name)
