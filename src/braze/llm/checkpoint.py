"""The tensors of a safetensors checkpoint, read one at a time."""

import math
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from braze.errors import MissingFileError, ModelError
from braze.llm.files import read_json

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
_FLOAT_BYTES = {"F32": 4, "F16": 2, "BF16": 2}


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


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        files = [_open(path) for path in weight_files(folder)]
        self._files = {name: file for file in files for name in file.keys()}  # noqa: SIM118
        # Older checkpoints store the rotary frequencies, and some a copy of a tied head.
        self.unread = {n for n in self._files if not n.endswith(("inv_freq", "lm_head.weight"))}

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def sizes(self) -> list[tuple[int, int]]:
        """The element count of each tensor, and the bytes that it takes in the file."""
        sizes = []
        for name, file in self._files.items():
            header = file.get_slice(name)
            count = math.prod(header.get_shape())
            sizes.append((count, count * _FLOAT_BYTES.get(header.get_dtype(), 1)))
        return sizes

    def read(self, name: str, *shape: int) -> torch.Tensor:
        """The tensor `name`, which the config says has `shape`."""
        if name not in self._files:
            raise ModelError(f"config.json calls for {name}, which {self._folder} does not hold")
        header = self._files[name].get_slice(name)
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
        tensor: torch.Tensor = self._files[name].get_tensor(name)
        return tensor
