"""Where a model comes from. The engine sees the same of every kind of source."""

from pathlib import Path
from typing import Any, Protocol

from braze.llm.sources.checkpoint import Checkpoint
from braze.llm.sources.files import read_json
from braze.llm.sources.generation import sampling_defaults
from braze.llm.sources.gguf.source import GgufFile
from braze.llm.sources.safetensors import SafetensorsCheckpoint


class Source(Protocol):
    @property
    def path(self) -> Path: ...

    @property
    def config_path(self) -> Path:
        """The file that errors in the config name."""

    def config_fields(self) -> dict[str, Any]:
        """What config.json holds, or would."""

    def sampling_defaults(self) -> dict[str, float | int]: ...

    def checkpoint(self, ignored: tuple[str, ...]) -> Checkpoint:
        """Tensors whose names start with one of `ignored` are as good as absent."""


class Folder:
    """A model as transformers saves it."""

    def __init__(self, path: Path) -> None:
        self.path, self.config_path = path, path / "config.json"

    def config_fields(self) -> dict[str, Any]:
        return read_json(self.config_path)

    def sampling_defaults(self) -> dict[str, float | int]:
        return sampling_defaults(self.path)

    def checkpoint(self, ignored: tuple[str, ...]) -> Checkpoint:
        return SafetensorsCheckpoint(self.path, ignored)


def open_source(path: Path) -> Source:
    """`path` is what `hub.locate` gave."""
    return Folder(path) if path.is_dir() else GgufFile(path)
