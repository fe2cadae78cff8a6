"""From a model's name to an engine, in one process or on many ranks."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from braze.llm.cache.sizing import Capacity, context_length
from braze.llm.engine.loader import Loaded, load
from braze.llm.models import read_config
from braze.llm.sources.gguf.source import GgufFile
from braze.llm.sources.hub import locate
from braze.llm.sources.source import open_source
from braze.llm.text.gguf_vocabulary import tokenizer_files
from braze.llm.text.tokenizer import Tokenizer
from braze.llm.text.tokenizer_files import TokenizerFiles


class ModelFiles:
    """Fetches a model and reads its small files. What those refuse costs no download of weights.

    `sizes` are those of tensor, pipeline and data parallelism.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        device: torch.device,
        capacity: Capacity,
        sizes: tuple[int, int, int],
        split_experts: bool | None,
    ) -> None:
        path = locate(model, partial(self._check, device, capacity, sizes, split_experts))
        if isinstance(self._source, GgufFile):
            files = tokenizer_files(self._source.header, self.config.vocab_size)
        else:
            files = TokenizerFiles.from_folder(path)
        self.tokenizer = Tokenizer(files)

    def _check(
        self,
        device: torch.device,
        capacity: Capacity,
        sizes: tuple[int, int, int],
        split_experts: bool | None,
        path: Path,
    ) -> None:
        source = self._source = open_source(path)
        family, self.config = read_config(source)
        self.sampling_defaults = source.sampling_defaults()
        context_length(self.config, capacity)
        arguments = source, family, self.config, device, capacity
        self.load: Callable[[], Loaded] = partial(load, *arguments)
        if max(sizes) > 1 or split_experts:
            from braze.llm.parallel.layout import plan_layout
            from braze.llm.parallel.loader import check_launch, load_on_ranks

            layout = plan_layout(self.config, *sizes, split_experts)
            check_launch(layout, device)
            self.load = partial(load_on_ranks, *arguments, layout)
