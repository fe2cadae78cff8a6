"""A tensor in a safetensors file, of which any part can be read without the rest."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from braze.errors import ModelError

FLOATS = ("F32", "F16", "BF16")
_DTYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I32": torch.int32,
    "I64": torch.int64,
}


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int
    nbytes: int
    file: Any = None  # The open file, if this is the whole of the tensor `name` in it.

    def error(self, problem: str) -> ModelError:
        return ModelError(f"{self.path}: {self.name} {problem}")

    def expect(self, dtypes: Collection[str], *shapes: tuple[int, ...]) -> "StoredTensor":
        """This tensor, if it has one of `dtypes`, and one of `shapes` if any are given."""
        if self.dtype not in dtypes:
            raise self.error(f"is stored as {self.dtype}, but should be {' or '.join(dtypes)}")
        if shapes and self.shape not in shapes:
            raise self.error(
                f"has shape {list(self.shape)}, but the config and the layer's other tensors "
                f"imply {list(shapes[0])}"
            )
        return self

    def reshaped(self, *shape: int) -> "StoredTensor":
        return self if shape == self.shape else replace(self, shape=shape, file=None)

    def item(self, index: int) -> "StoredTensor":
        """One along the first dimension."""
        size = self.nbytes // self.shape[0]
        offset = self.offset + index * size
        return replace(self, shape=self.shape[1:], offset=offset, nbytes=size, file=None)

    def read(self, *runs: range) -> torch.Tensor:
        """The part that `runs` give of the first dimensions."""
        is_whole = tuple(map(len, runs)) == self.shape[: len(runs)]
        try:
            if is_whole and self.file is not None:
                tensor: torch.Tensor = self.file.get_tensor(self.name)
                return tensor
            return self._read_part(runs)
        except (SafetensorError, OSError, ValueError) as error:
            raise self.error(f"cannot be read: {error}") from None

    def _read_part(self, runs: Sequence[range]) -> torch.Tensor:
        # Unless it maps the whole file, safetensors reads all of a tensor to give a slice of it.
        dtype = _DTYPES[self.dtype]
        part = tuple(slice(run.start, run.stop) for run in runs)
        tensor = torch.empty((*map(len, runs), *self.shape[len(runs) :]), dtype=dtype)
        if tensor.numel():
            mapped = np.memmap(self.path, f"u{dtype.itemsize}", "r", self.offset, self.shape)
            bits = tensor.view(-1).view(torch.uint8).numpy().view(mapped.dtype)
            bits.reshape(tensor.shape)[...] = mapped[part]
        return tensor


def stored_tensors(path: Path) -> list[StoredTensor]:
    try:
        # This checks the header. Mapped pages would count against us while the file is open.
        file: Any = safe_open(path, framework="pt", backend="pread")
        with path.open("rb") as stream:
            header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
            data = stream.tell()
    except (SafetensorError, OSError, ValueError) as error:
        raise ModelError(f"the weight file {path} is truncated or damaged: {error}") from None
    tensors = []
    for name in file.keys():  # noqa: SIM118
        entry = header[name]
        dtype, shape, (start, stop) = entry["dtype"], tuple(entry["shape"]), entry["data_offsets"]
        tensors.append(StoredTensor(path, name, dtype, shape, data + start, stop - start, file))
    return tensors
