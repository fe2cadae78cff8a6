"""The tensors of a safetensors checkpoint, read one at a time."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from braze.errors import MissingFileError, ModelError
from braze.llm.sources.checkpoint import Checkpoint
from braze.llm.sources.files import read_json

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
_FLOAT_BYTES = {"F32": 4, "F16": 2, "BF16": 2}
# Multimodal checkpoints nest their parts in a way that depends on the version that saved them.
_PREFIXES = {
    "language_model.model.": "model.",
    "language_model.lm_head.": "lm_head.",
    "model.language_model.": "model.",
    "model.visual.": "visual.",
    "model.vision_tower.": "vision_tower.",
    "model.multi_modal_projector.": "multi_modal_projector.",
}
_PREFIX = re.compile(f"^({'|'.join(map(re.escape, _PREFIXES))})")


def weight_files(folder: Path) -> list[Path]:
    """The files that should hold the weights. Any others in the folder are ignored."""
    index = folder / INDEX_FILE
    if (folder / SINGLE_FILE).exists() or not index.exists():
        return [folder / SINGLE_FILE]
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise ModelError(f"{index} has no weight_map")
    for name in shards.values():
        if not isinstance(name, str) or Path(name).name != name:
            raise ModelError(f"{index} names {name!r}, which is not a file beside it")
    return [folder / name for name in sorted(set(shards.values()))]


def _open(path: Path) -> Any:
    if not path.exists():
        pickles = [*path.parent.glob("pytorch_model*.bin"), *path.parent.glob("*.pt*")]
        hint = f"Braze never loads pickled weights such as {pickles[0].name}" if pickles else None
        raise MissingFileError(f"the weight file {path} is missing" + (f"; {hint}" if hint else ""))
    try:
        # Mapped pages would count against the process for as long as the file stayed open.
        return safe_open(path, framework="pt", backend="pread")
    except (SafetensorError, OSError) as error:
        raise ModelError(f"the weight file {path} is truncated or damaged: {error}") from None


class SafetensorsCheckpoint(Checkpoint):
    """Tensors whose names start with one of `ignored` are as good as absent."""

    def __init__(self, folder: Path, ignored: tuple[str, ...] = ()) -> None:
        paths = weight_files(folder)
        self._tensors = {}  # by plain name: the file, and the name in it
        for file in map(_open, paths):
            for stored in file.keys():  # noqa: SIM118
                name = _PREFIX.sub(lambda found: _PREFIXES[found[0]], stored)
                # Older checkpoints store the rotary frequencies.
                if not name.startswith(ignored) and not name.endswith("inv_freq"):
                    self._tensors[name] = file, stored
        super().__init__(folder, paths, self._tensors)

    def sizes(self) -> dict[str, tuple[int, int]]:
        sizes = {}
        for name, (file, stored) in self._tensors.items():
            header = file.get_slice(stored)
            count = math.prod(header.get_shape())
            sizes[name] = count, count * _FLOAT_BYTES.get(header.get_dtype(), 1)
        return sizes

    def read(self, name: str, shape: tuple[int, ...], runs: Sequence[range]) -> torch.Tensor:
        header = self._header(name, shape)
        file, stored = self._tensors[name]
        is_whole = tuple(map(len, runs)) == shape
        part = tuple(slice(run.start, run.stop) for run in runs)
        tensor: torch.Tensor = file.get_tensor(stored) if is_whole else header[part]
        return tensor

    def _header(self, name: str, shape: tuple[int, ...]) -> Any:
        if name not in self._tensors:
            raise ModelError(f"config.json calls for {name}, which {self.path} does not hold")
        file, stored = self._tensors[name]
        header = file.get_slice(stored)
        if header.get_dtype() not in _FLOAT_BYTES:
            raise ModelError(
                f"{name} is stored as {header.get_dtype()}, a quantised or unusual format that "
                f"Braze does not read; use a checkpoint in {', '.join(_FLOAT_BYTES)}"
            )
        if tuple(header.get_shape()) != shape:
            raise ModelError(
                f"{name} has shape {header.get_shape()}, but config.json implies {list(shape)}"
            )
        self.unread.discard(name)
        return header
