"""A GGUF file as a `Source`."""

from pathlib import Path
from typing import Any

from braze.llm.sources.checkpoint import Checkpoint
from braze.llm.sources.generation import checked_defaults
from braze.llm.sources.gguf.checkpoint import GgufCheckpoint
from braze.llm.sources.gguf.config import config_fields
from braze.llm.sources.gguf.header import read_header

_SAMPLING_KEYS = {
    "temperature": "general.sampling.temp",
    "top_p": "general.sampling.top_p",
    "top_k": "general.sampling.top_k",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}


class GgufFile:
    def __init__(self, path: Path) -> None:
        self.header = read_header(path)
        self.path = self.config_path = self.header.path

    def config_fields(self) -> dict[str, Any]:
        return config_fields(self.header)

    def sampling_defaults(self) -> dict[str, float | int]:
        # They are stored in float32, whose 0.6 would read as 0.6000000238.
        given = {
            name: float(f"{self.header.get(key, float):.7g}")
            for name, key in _SAMPLING_KEYS.items()
            if key in self.header.metadata
        }
        return checked_defaults(given, self.path)

    def checkpoint(self, ignored: tuple[str, ...]) -> Checkpoint:
        return GgufCheckpoint(self.header, self.config_fields(), ignored)
