"""From a model's name to an engine, in one process or on many ranks."""

import gc
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from braze.errors import ArgumentError, ArgumentTypeError, ModelError, OutOfMemoryError, warn_once
from braze.llm.cache.sizing import Capacity, context_length, context_within
from braze.llm.drafting import plan_draft_model, plan_mtp, repeats_rows
from braze.llm.engine.loader import DrafterLoader, Loaded, Speculation, load
from braze.llm.engine.speculation.config import SpeculativeConfig
from braze.llm.models import NotNativeError, read_config
from braze.llm.pooling.loading import PoolingModel, is_pooling_model
from braze.llm.sources.config import ModelConfig
from braze.llm.sources.gguf.source import GgufFile
from braze.llm.sources.hub import locate, locate_tokenizer
from braze.llm.sources.source import Source, open_source
from braze.llm.text.gguf_vocabulary import tokenizer_files
from braze.llm.text.tokenizer import Tokenizer
from braze.llm.text.tokenizer_files import TokenizerFiles, model_eos_ids
from braze.runtime.memory import is_out_of_memory

if TYPE_CHECKING:
    from braze.llm.models.transformers.config import TransformersConfig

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
    speculation: SpeculativeConfig = field(default_factory=SpeculativeConfig)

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

    config: "ModelConfig | TransformersConfig"
    _load: Callable[[Speculation | None], Loaded]
    pooling: PoolingModel | None = None
    tokenizer: Tokenizer
    sampling_defaults: dict[str, float | int]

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
        self._has_ranks = max(sizes) > 1 or bool(split_experts)
        self._repeats_rows = False  # to the bit in any step, so that drafts can change no answer
        self._load_drafter: DrafterLoader | None = None
        locate(
            model,
            self._check,
            revision=options.revision,
            with_tokenizer=options.tokenizer is None,
            with_code=options.trust_remote_code and options.model_impl != "braze",
        )

    def load(self) -> Loaded:
        try:
            return self._load_engine()
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        # Out here, no traceback holds what was loaded, so the caller can try again with less.
        gc.collect()
        other_device = "" if self._device.type == "cpu" else ', or device="cpu"'
        raise OutOfMemoryError(
            f"{self._device} ran out of memory while the model loaded. Free some there, or give a "
            f'smaller kv_cache_tokens or max_model_len, or quantization="int4"{other_device}'
        )

    def _load_engine(self) -> Loaded:
        method, longest, *_ = self.options.speculation
        if method == "none" or not (method or self._repeats_rows):
            return self._load(None)
        return self._load(Speculation(longest, self.tokenizer.token_bytes, self._load_drafter))

    def _check(self, path: Path) -> None:
        source = open_source(path)
        if self._pools(source):
            self._plan_pooling(source)
            return
        if self.options.model_impl == "transformers":
            self._plan_transformers(source, None)
        else:
            try:
                self._plan_native(source)
            except NotNativeError as error:
                if self.options.model_impl == "braze" or isinstance(source, GgufFile):
                    raise
                self._plan_transformers(source, error)
        self.sampling_defaults = source.sampling_defaults()
        self.tokenizer = Tokenizer(self._tokenizer_files(source))
        if (draft := (options := self.options.speculation).model) is not None:
            target = self.tokenizer, self.config.vocab_size, self._capacity
            self._load_drafter = plan_draft_model(draft, options, *target)

    def _refuse_drafter(self, reason: str) -> None:
        if (method := self.options.speculation.method) in ("draft_model", "mtp"):
            raise ArgumentError(f"speculative_config's method {method} {reason}; ngram works there")

    def _pools(self, source: Source) -> bool:
        options = self.options
        if options.runner == options.task == "auto":
            is_asked = options.convert == "embed" or options.pooler_config is not None
            return is_asked or is_pooling_model(source)
        return "generate" not in (options.runner, options.task)

    def _plan_pooling(self, source: Source) -> None:
        if self._has_ranks or self.options.model_impl == "transformers":
            raise ArgumentError("a pooling model runs in one process, and not through transformers")
        if self.options.speculation.method not in (None, "none"):
            raise ArgumentError(
                "a pooling model generates nothing, so it takes no speculative_config"
            )
        model = PoolingModel(source, self._device, self._capacity, self.options.pooler_config)
        self.pooling, self.config, self._load = model, model.config, lambda _: model.load()
        self.tokenizer = model.read_tokenizer(self._tokenizer_files(source))
        self.sampling_defaults = {}

    def _plan_native(self, source: Source) -> None:
        family, config = read_config(source)
        context = context_length(config, self._capacity)
        arguments = source, family, config, self._device, self._capacity, context
        self.config, self._load = config, partial(load, *arguments)
        self._repeats_rows = repeats_rows(self._device)
        if self.options.speculation.method == "mtp":
            self._load_drafter = plan_mtp(source, family, config)
        if self._has_ranks:
            self._refuse_drafter("needs the model in one process")
            from braze.llm.parallel.layout import plan_layout
            from braze.llm.parallel.loader import check_launch, load_on_ranks

            layout = plan_layout(config, *self._sizes, self._split_experts)
            rank = check_launch(layout, self._device)
            self._load = partial(load_on_ranks, *arguments, layout, rank)
            # An all-reduce may choose the order of its sums by the size of the step.
            self._repeats_rows &= layout.tensor == 1 and not layout.splits_experts

    def _plan_transformers(self, source: Source, refusal: NotNativeError | None) -> None:
        """`refusal` is the native families', if they were asked."""
        self._refuse_drafter("needs a native family, and not the transformers adapter")
        folder, capacity = source.path, self._capacity
        with _through_transformers(folder, refusal):
            if isinstance(source, GgufFile):
                raise ModelError("a GGUF file needs a native family")
            if self._has_ranks:
                raise ModelError("only a native family runs on several ranks")
            try:
                from braze.llm.engine.transformers_loader import load_transformers
                from braze.llm.models.transformers.config import TransformersConfig
            except ImportError as error:
                raise ModelError(
                    "it needs the transformers extra: in a clone, "
                    f"pip install '.[transformers]' ({error})"
                ) from None
            config = TransformersConfig(
                folder, self.options.trust_remote_code, capacity.max_model_len
            )
        context = context_within(config.longest_context, capacity)

        def load_and_tell(speculation: Speculation | None) -> Loaded:
            with _through_transformers(folder, refusal):
                loaded = load_transformers(
                    folder, config, self._device, capacity, context, speculation
                )
            if refusal:
                warn_once(f"{refusal}. It runs through its implementation in transformers instead")
            return loaded

        self.config, self._load = config, load_and_tell

    def _tokenizer_files(self, source: Source) -> TokenizerFiles:
        if self.options.tokenizer is not None:
            files = TokenizerFiles.from_folder(locate_tokenizer(self.options.tokenizer))
            own = model_eos_ids(source.path) if source.path.is_dir() else frozenset()
            return replace(files, eos_ids=files.eos_ids | own)
        if isinstance(source, GgufFile):
            return tokenizer_files(source.header, self.config.vocab_size)
        return TokenizerFiles.from_folder(source.path)


@contextmanager
def _through_transformers(path: Path, refusal: NotNativeError | None) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        start = f"{refusal}. Nor can it" if refusal else f"{path} cannot"
        raise ModelError(f"{start} run through transformers: {error}") from error.__cause__
