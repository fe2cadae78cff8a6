"""From a pooling model's files to its engine and its `Pooler`."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from braze import ops
from braze.errors import ArgumentError, ModelError
from braze.llm.cache.sizing import Capacity, cache_size, context_length, new_manager
from braze.llm.cache.spec import CacheSize
from braze.llm.cache.storage import LayerCache, page_bytes
from braze.llm.engine.loader import Loaded, load_weights, start_engine
from braze.llm.layers.batch import Batch
from braze.llm.models import FAMILIES, Model, check_config, read_config
from braze.llm.pooling import head, pipeline
from braze.llm.pooling.encoder import ENCODER_TYPES, Encoder, EncoderConfig, read_classifier
from braze.llm.pooling.engine import EncoderEngine, EncoderRunner
from braze.llm.pooling.pooler import Pooler
from braze.llm.pooling.sequence import PoolingScheduler
from braze.llm.pooling.source import Headless
from braze.llm.pooling.tokenizer import PoolingTokenizer
from braze.llm.sources.checkpoint import Checkpoint
from braze.llm.sources.config import ModelConfig
from braze.llm.sources.modules import MODULES_FILE
from braze.llm.sources.safetensors import SafetensorsCheckpoint
from braze.llm.sources.source import Source
from braze.llm.text.tokenizer_files import TokenizerFiles

# Texts share little but a prompt or a query, so a larger cache would fill with what never returns.
_CACHE_TOKENS = 8192
_HEADS = re.compile(r"(Text)?Model$|For(CausalLM|ConditionalGeneration|SequenceClassification)$")


def is_pooling_model(source: Source) -> bool:
    """Whether its files say that it gives embeddings or scores, and not text."""
    fields = source.config_fields()
    if (source.path / MODULES_FILE).exists() or pipeline.is_classifier(fields):
        return True
    model_type, names = str(fields.get("model_type")), fields.get("architectures")
    if model_type in ENCODER_TYPES:
        return not fields.get("is_decoder")
    is_bare = isinstance(names, list) and any(str(each).endswith("Model") for each in names)
    return is_bare and model_type in FAMILIES


class PoolingModel:
    """Made from the small files, so what those refuse costs no download of weights."""

    tokenizer: PoolingTokenizer
    pooler: Pooler

    def __init__(
        self, source: Source, device: torch.device, capacity: Capacity, pooler_config: object
    ) -> None:
        self._source, self._device, self._capacity = source, device, capacity
        self._fields, self._headless = source.config_fields(), Headless(source)
        self.config: ModelConfig
        if self._headless.is_encoder:
            self.config = check_config(EncoderConfig, source.config_path, self._fields)
        elif (model_type := str(self._fields.get("model_type"))) not in FAMILIES:
            raise ModelError(
                f"{source.config_path}: model_type is {model_type!r}, but Braze's pooling models "
                f"are of the types {', '.join([*ENCODER_TYPES, *FAMILIES])}"
            )
        else:
            self._family, self.config = read_config(self._headless)
            self._check_architecture()
        if {"AutoModel", "AutoModelForSequenceClassification"} & set(
            self._fields.get("auto_map") or ()
        ):
            raise ModelError(
                f"{source.config_path}: auto_map says that the model is defined by its own code, "
                "which may differ from the family's, as by attending both ways. A pooling model's "
                "code is never run"
            )
        self._pipeline = pipeline.read_pipeline(
            source.path, self._fields, pooler_config, is_encoder=self._headless.is_encoder
        )
        labels = len(self._fields.get("id2label") or ()) or self._fields.get("num_labels", 2)
        if self._pipeline.has_classifier and labels != 1:
            raise ModelError(
                f"{source.config_path} describes a classifier with {labels} labels; Braze runs "
                "rerankers, which have one"
            )
        self._longest = self._context_limit()

    def read_tokenizer(self, files: TokenizerFiles) -> PoolingTokenizer:
        model_type = str(self._fields.get("model_type"))
        self.tokenizer = PoolingTokenizer(files, self._pipeline.transformer, model_type)
        if self._pipeline.activation is not None:
            self.tokenizer.check_pairs(getattr(self.config, "type_vocab_size", 2))
        return self.tokenizer

    def load(self) -> Loaded:
        """It also makes the `pooler`."""
        config, own_head, context = self.config, self._read_head(), self._longest
        if self._capacity.max_model_len is None:
            context = min(context, self.tokenizer.max_length or context)
        padding = None
        if isinstance(config, EncoderConfig):
            loaded = self._load_encoder(config, context)
        else:
            loaded = self._load_decoder(context)
            padding = self._fields.get("pad_token_id") if self._pipeline.has_classifier else None
        limits = config.vocab_size, loaded.max_model_len
        self.pooler = Pooler(self._pipeline, own_head, self.tokenizer, *limits, padding)
        return loaded

    def _load_encoder(self, config: EncoderConfig, context: int) -> Loaded:
        device, first_only = self._device, self._pipeline.modes == ("cls",)
        first_only &= self._pipeline.include_prompt
        build = partial(Encoder, config, max_model_len=context, first_only=first_only)
        model, _, quantization = load_weights(self._headless, config, device, build)
        no_cache = new_manager({}, CacheSize(0, 0), device, self._capacity)
        engine = EncoderEngine(EncoderRunner(model, context, device), PoolingScheduler(no_cache))
        return Loaded(engine, context, model.weight_bytes, None, quantization)

    def _load_decoder(self, context: int) -> Loaded:
        family, config, device = self._family, self.config, self._device
        model, _, quantization = load_weights(
            self._headless,
            config,
            device,
            lambda weights: _HiddenStates(family(config, weights, context)),
            family.ignored_weights(config),
        )
        pools, capacity = page_bytes(model.cache_specs), self._capacity
        if capacity.kv_cache_tokens is None:
            tokens = cache_size(pools, device, context, capacity).tokens
            capacity = capacity._replace(kv_cache_tokens=min(tokens, max(context, _CACHE_TOKENS)))
        arguments = model, pools, config.hidden_size, device, capacity, context, PoolingScheduler
        engine, context = start_engine(*arguments, takes_adapters=False)
        return Loaded(engine, context, model.weight_bytes, None, quantization)

    def _check_architecture(self) -> None:
        """Any head will do, but `Qwen2BiModel`, say, is not Qwen2."""
        names = self._fields.get("architectures") or []
        stems = {_HEADS.sub("", each) for each in self._family.architectures}
        for name in names if isinstance(names, list) else [names]:
            if _HEADS.sub("", str(name)) not in stems:
                raise ModelError(f"{self._source.config_path}: unknown architecture {name!r:.80}")

    def _context_limit(self) -> int:
        config, asked = self.config, self._capacity.max_model_len
        if not isinstance(config, EncoderConfig):
            return context_length(config, self._capacity)
        if (asked or 0) > config.longest:
            raise ArgumentError(
                f"max_model_len is {asked}, but the model's limit is {config.longest}"
            )
        return asked or config.longest

    def _read_head(self) -> head.Head:
        own, config = self._pipeline, self.config
        width = config.hidden_size * len(own.modes)
        modules: list[head.Module] = []
        if own.has_classifier:
            stored, width = self._source.checkpoint(()), 1
            if isinstance(config, EncoderConfig):
                modules += read_classifier(stored, config)
            else:
                modules.append(
                    head.Dense.read(stored, "score", (1, config.hidden_size), bias=False)
                )
        for folder, settings in own.modules:
            module, width = self._read_module(folder, settings, width)
            modules.append(module)
        if own.activation is not None and width != 1:
            raise ModelError(
                f"{self._source.path} gives {width} scores for a pair; Braze runs rerankers, which "
                "give one"
            )
        cut = own.model.truncate_dim
        return head.Head(own.modes, modules, width, own.activation, own.normalizes, cut)

    def _read_module(
        self, folder: Path, settings: pipeline.ModuleSettings, width: int
    ) -> tuple[head.Module, int]:
        """A module that takes `width` values, and how many it gives."""
        match settings:
            case pipeline.NormalizeSettings():
                return head.normalize, width
            case pipeline.LogitScoreSettings():
                return _logit_score(self._source.checkpoint(()), self.config, settings), 1
            case pipeline.LayerNormSettings(dimension=taken) if taken == width:
                stored = SafetensorsCheckpoint(folder)
                parts = (head.read_floats(stored, f"norm.{x}", width) for x in ("weight", "bias"))
                return head.LayerNorm(*parts), width
            case pipeline.DenseSettings(in_features=taken) if taken == width:
                return _dense(SafetensorsCheckpoint(folder), settings), settings.out_features
        raise ModelError(f"{folder} does not take the {width} values that come before it")


def _dense(stored: Checkpoint, settings: pipeline.DenseSettings) -> head.Dense:
    shape = settings.out_features, settings.in_features
    dense = head.Dense.read(
        stored, "linear", shape, settings.activation_function, bias=settings.bias
    )
    if not settings.use_residual:
        return dense
    if shape[0] == shape[1]:
        return replace(dense, residual=lambda x: x)
    return replace(dense, residual=head.Dense.read(stored, "residual", shape, bias=False))


def _logit_score(
    stored: Checkpoint, config: ModelConfig, settings: pipeline.LogitScoreSettings
) -> head.Dense:
    """The logit of one token, less that of another, needs only their rows of the output head."""
    names = "lm_head.weight", "model.embed_tokens.weight", "embed_tokens.weight"
    name = next((each for each in names if each in stored), names[0])

    def row(token: int) -> torch.Tensor:
        if token >= config.vocab_size:
            raise ModelError(f"{stored.path} scores by token {token}, which it does not have")
        runs = range(token, token + 1), range(config.hidden_size)
        return stored.read(name, (config.vocab_size, config.hidden_size), runs).float()

    against = 0 if settings.false_token_id is None else row(settings.false_token_id)
    return head.Dense((row(settings.true_token_id) - against).numpy())


class _HiddenStates:
    """A decoder as a `Network` whose logits are its last hidden states."""

    def __init__(self, model: Model) -> None:
        self._model, self.prepare = model, model.prepare
        self.cache_specs, self.projections = model.cache_specs, model.projections
        self.weight_bytes = model.weight_bytes - model.head.nbytes

    def forward(self, batch: Batch, caches: Sequence[LayerCache], logits: torch.Tensor) -> None:
        model = self._model
        hidden = model.hidden[: len(batch.token_ids)]
        model.embed(batch, hidden)
        ops.rms_norm(model.run_layers(hidden, batch, caches), *model.norm, out=logits)
