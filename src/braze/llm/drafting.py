"""From `speculative_config` to what an engine is to speculate with, if anything."""

import os
from functools import partial
from pathlib import Path

import torch

from braze import settings
from braze.errors import ArgumentError, ModelError
from braze.llm.cache.sizing import Capacity
from braze.llm.engine.loader import DrafterLoader
from braze.llm.engine.speculation.config import SpeculativeConfig
from braze.llm.engine.speculation.loader import load_draft_model, load_mtp
from braze.llm.models import Model, read_config
from braze.llm.sources.config import ModelConfig
from braze.llm.sources.gguf.source import GgufFile
from braze.llm.sources.hub import locate
from braze.llm.sources.source import Source, open_source
from braze.llm.text.gguf_vocabulary import tokenizer_files
from braze.llm.text.tokenizer import Tokenizer
from braze.llm.text.tokenizer_files import TokenizerFiles
from braze.ops.selection import choose

_COMPARED_TOKENS = 200
_LEAST_AGREEMENT = 0.9  # Models of one series differ in their special tokens.


def repeats_rows(device: torch.device) -> bool:
    """Whether a row's result is the same to the bit in any step, as on Braze's CPU kernels."""
    backend, overlay = choose(settings.current().backend, device)
    return backend.name == "cpu" and overlay is None


def plan_mtp(source: Source, family: type[Model], config: ModelConfig) -> DrafterLoader:
    names = family.mtp_names(config)
    if names is None:
        raise ArgumentError(
            f"speculative_config's method is mtp, but {source.path} has no MTP head"
        )
    if isinstance(source, GgufFile):
        raise ArgumentError("an MTP head is read from safetensors, and not from a GGUF file")
    return partial(load_mtp, source, names)


def plan_draft_model(
    model: str | os.PathLike[str],
    options: SpeculativeConfig,
    tokenizer: Tokenizer,
    vocab_size: int,
    capacity: Capacity,
) -> DrafterLoader:
    """Fetch it, unless its small files show that it cannot draft for this `tokenizer`."""

    def check(path: Path) -> None:
        source = open_source(path)
        size = read_config(source)[1].vocab_size
        if isinstance(source, GgufFile):
            own = Tokenizer(tokenizer_files(source.header, size))
        else:
            own = Tokenizer(TokenizerFiles.from_folder(path))
        shared = min(size, vocab_size)
        ids = range(0, shared, max(shared // _COMPARED_TOKENS, 1))
        same = sum(own.token_bytes(each) == tokenizer.token_bytes(each) for each in ids)
        if same < _LEAST_AGREEMENT * len(ids):
            raise ModelError(f"the draft model {path} has another tokenizer than the model")

    with settings.override(quantization=options.quantization or "auto"):
        quantization = settings.current().quantization
    source = open_source(locate(model, check, revision=options.revision))
    return partial(load_draft_model, source, *read_config(source), quantization, capacity)
