"""Loads a draft model or an MTP head, beside a model that has been loaded."""

from braze import settings
from braze.errors import ModelError
from braze.llm.cache.manager import CacheManager
from braze.llm.cache.sizing import Capacity, context_length, new_manager
from braze.llm.cache.spec import CacheSize, Retention
from braze.llm.cache.storage import page_bytes
from braze.llm.engine.loader import LoadedDrafter, load_weights
from braze.llm.engine.runner import Runner
from braze.llm.engine.speculation.draft_model import DraftModel
from braze.llm.engine.speculation.mtp import MtpDrafter
from braze.llm.layers.loader import WeightLoader
from braze.llm.layers.packed import PackedWeights, build_cached
from braze.llm.models import Model
from braze.llm.models.decoder import MtpNames
from braze.llm.models.mtp import MtpCheckpoint, MtpHead, WithStates
from braze.llm.sources.config import ModelConfig
from braze.llm.sources.source import Source


def load_draft_model(
    source: Source,
    family: type[Model],
    config: ModelConfig,
    quantization: str,
    capacity: Capacity,
    target: Model,
    context: int,
) -> LoadedDrafter:
    device = target.hidden.device
    longest = min(context, context_length(config, Capacity(None, None, capacity.prefix_caching)))
    ignored = *family.ignored_weights(config), "visual."
    with settings.override(quantization=quantization):
        model, _, _ = load_weights(
            source, config, device, lambda weights: family(config, weights, longest), ignored
        )
    pools = page_bytes(model.cache_specs)

    def start(size: CacheSize, context: int, _: CacheManager) -> DraftModel:
        pages, context = {each: each.pool_size(size) for each in pools}, min(context, longest)
        runner = Runner(model, pages, context, config.vocab_size, device)
        cache = new_manager(pools, size, device, capacity)
        return DraftModel(runner, target.config.vocab_size, cache, context)

    return LoadedDrafter(target, pools, start)


def load_mtp(source: Source, names: MtpNames, target: Model, _context: int) -> LoadedDrafter:
    config, device, pool = target.config, target.hidden.device, Retention()
    if pool not in page_bytes(target.cache_specs):
        raise ModelError(
            f"an MTP head needs a model with full attention, and {source.path} has none"
        )
    ignored = (each for each in target.ignored_weights(config) if not names.layer.startswith(each))
    checkpoint = MtpCheckpoint(source.checkpoint(tuple(ignored)), names, config.num_hidden_layers)
    quantization = settings.current().quantization
    weights = WeightLoader(checkpoint, quantization, device)
    weights.check_fits(config)

    def build(packed: PackedWeights) -> MtpHead:
        return MtpHead(target, WeightLoader(checkpoint, quantization, device, packed), names)

    head = build_cached(build, checkpoint, source.config_fields(), weights.format, device, "mtp")
    network = WithStates(target)

    def start(size: CacheSize, context: int, cache: CacheManager) -> MtpDrafter:
        runner = Runner(head, {pool: pool.pool_size(size)}, context, config.vocab_size, device)
        return MtpDrafter(runner, list(cache.pools).index(pool), network.states, head.states)

    return LoadedDrafter(network, page_bytes(head.cache_specs), start)
