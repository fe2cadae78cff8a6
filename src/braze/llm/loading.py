"""From a model's name to an engine, in one process or on many ranks."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from braze.errors import ArgumentError, ArgumentTypeError
from braze.llm.cache.sizing import Capacity, context_length
from braze.llm.engine.loader import Loaded, load
from braze.llm.models import read_config
from braze.llm.pooling.loading import PoolingModel, is_pooling_model
from braze.llm.sources.gguf.source import GgufFile
from braze.llm.sources.hub import locate, locate_tokenizer
from braze.llm.sources.source import Source, open_source
from braze.llm.text.gguf_vocabulary import tokenizer_files
from braze.llm.text.tokenizer import Tokenizer
from braze.llm.text.tokenizer_files import TokenizerFiles, model_eos_ids

_CHOICES = {
    "dtype": ("auto", "half", "float16", "bfloat16", "float", "float32"),
    "runner": ("auto", "generate", "pooling"),
    "convert": ("auto", "none", "embed"),
    "task": ("auto", "generate", "embed", "score"),
    "model_impl": ("auto", "braze", "transformers"),
}


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """Which files `LLM` loads, and what runs them. The names are vLLM's.

    `dtype` has no effect: all arithmetic is float32, and `quantization` decides the weights.
    """

    revision: str | None = None
    tokenizer: str | os.PathLike[str] | None = None
    dtype: str | torch.dtype = "auto"
    runner: str = "auto"
    convert: str = "auto"
    task: str = "auto"
    pooler_config: Mapping[str, object] | None = None
    model_impl: str = "auto"
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        for name, kinds, expected in (
            ("revision", str | None, "a branch, a tag or a commit"),
            ("tokenizer", str | os.PathLike | None, "a hub name or a folder"),
            ("trust_remote_code", bool, "True or False"),
        ):
            if not isinstance(value := getattr(self, name), kinds):
                raise ArgumentTypeError(f"{name} must be {expected}, not {value!r:.80}")
        for name, choices in _CHOICES.items():
            value = getattr(self, name)
            given = str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else value
            if given not in choices:
                raise ArgumentError(f"{name} is {value!r:.80}; choose from {', '.join(choices)}")


class ModelFiles:
    """Fetches a model and reads its small files. What those refuse costs no download of weights.

    `sizes` are those of tensor, pipeline and data parallelism.
    """

    load: Callable[[], Loaded]
    pooling: PoolingModel | None = None
    tokenizer: Tokenizer

    def __init__(
        self,
        model: str | os.PathLike[str],
        device: torch.device,
        capacity: Capacity,
        sizes: tuple[int, int, int],
        split_experts: bool | None,
        options: LoadOptions = LoadOptions(),
    ) -> None:
        self.options, self._device, self._capacity = options, device, capacity
        self._sizes, self._split_experts = sizes, split_experts
        locate(
            model, self._check, revision=options.revision, with_tokenizer=options.tokenizer is None
        )

    def _check(self, path: Path) -> None:
        source = open_source(path)
        if self._pools(source):
            self._plan_pooling(source)
            return
        self._plan_native(source)
        self.sampling_defaults = source.sampling_defaults()
        self.tokenizer = Tokenizer(self._tokenizer_files(source))

    def _pools(self, source: Source) -> bool:
        options = self.options
        if options.runner == options.task == "auto":
            is_asked = options.convert == "embed" or options.pooler_config is not None
            return is_asked or is_pooling_model(source)
        return "generate" not in (options.runner, options.task)

    def _plan_pooling(self, source: Source) -> None:
        if max(self._sizes) > 1 or self._split_experts or self.options.model_impl == "transformers":
            raise ArgumentError("a pooling model runs in one process, and not through transformers")
        model = PoolingModel(source, self._device, self._capacity, self.options.pooler_config)
        self.pooling, self.config, self.load = model, model.config, model.load
        self.tokenizer = model.read_tokenizer(self._tokenizer_files(source))
        self.sampling_defaults: dict[str, float | int] = {}

    def _plan_native(self, source: Source) -> None:
        family, self.config = read_config(source)
        context = context_length(self.config, self._capacity)
        arguments = source, family, self.config, self._device, self._capacity, context
        self.load = partial(load, *arguments)
        if max(self._sizes) > 1 or self._split_experts:
            from braze.llm.parallel.layout import plan_layout
            from braze.llm.parallel.loader import check_launch, load_on_ranks

            layout = plan_layout(self.config, *self._sizes, self._split_experts)
            rank = check_launch(layout, self._device)
            self.load = partial(load_on_ranks, *arguments, layout, rank)

    def _tokenizer_files(self, source: Source) -> TokenizerFiles:
        if self.options.tokenizer is not None:
            files = TokenizerFiles.from_folder(locate_tokenizer(self.options.tokenizer))
            own = model_eos_ids(source.path) if source.path.is_dir() else frozenset()
            return replace(files, eos_ids=files.eos_ids | own)
        if isinstance(source, GgufFile):
            return tokenizer_files(source.header, self.config.vocab_size)
        return TokenizerFiles.from_folder(source.path)
