"""A pooling model's files, shown to the loader as those of a transformer with no head."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from braze.errors import ModelError
from braze.llm.pooling.encoder import ENCODER_TYPES, encoder_name
from braze.llm.sources.checkpoint import Checkpoint, Matrix
from braze.llm.sources.source import Source

_DECODER_HEADS = ("lm_head.", "score.")


class Headless:
    """Its config names no architecture, and ties the head to the embedding, which costs nothing."""

    def __init__(self, source: Source) -> None:
        self.path, self.config_path, self._source = source.path, source.config_path, source
        self.is_encoder = source.config_fields().get("model_type") in ENCODER_TYPES

    def config_fields(self) -> dict[str, Any]:
        return self._source.config_fields() | {"architectures": None, "tie_word_embeddings": True}

    def sampling_defaults(self) -> dict[str, float | int]:
        return {}

    def checkpoint(self, ignored: tuple[str, ...]) -> Checkpoint:
        stored = self._source.checkpoint(ignored)
        if self.is_encoder:
            return _Renamed(stored, encoder_name)
        prefix = "model." if "embed_tokens.weight" in stored else ""
        return _Renamed(stored, lambda x: None if x.startswith(_DECODER_HEADS) else prefix + x)


class _Renamed(Checkpoint):
    """A tensor whose new name is None is as good as absent."""

    def __init__(self, stored: Checkpoint, rename: Callable[[str], str | None]) -> None:
        self._stored = stored
        self._stored_names = {new: old for old in stored.sizes() if (new := rename(old))}
        super().__init__(stored.path, stored.stamps, self._stored_names)
        self.unread = {new for new, old in self._stored_names.items() if old in stored.unread}
        self.scheme, self.column_multiple = stored.scheme, stored.column_multiple
        self.widened = frozenset(filter(None, map(rename, stored.widened)))

    def sizes(self) -> dict[str, tuple[int, int]]:
        sizes = self._stored.sizes()
        return {new: sizes[old] for new, old in self._stored_names.items()}

    def read(self, name: str, shape: tuple[int, ...], runs: Sequence[range]) -> torch.Tensor:
        return self._stored.read(self._take(name), shape, runs)

    def read_matrix(self, name: str, shape: tuple[int, ...], runs: Sequence[range]) -> Matrix:
        return self._stored.read_matrix(self._take(name), shape, runs)

    def _take(self, name: str) -> str:
        if name not in self._stored_names:
            raise ModelError(f"config.json calls for {name}, which {self.path} does not hold")
        self.unread.discard(name)
        return self._stored_names[name]
