"""The tensors of a safetensors checkpoint, read one at a time."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

import torch

from braze.errors import MissingFileError, ModelError
from braze.llm.sources.checkpoint import Checkpoint, Matrix, stamp
from braze.llm.sources.files import read_json
from braze.llm.sources.schemes.config import QUANTIZE_CONFIG, find_scheme
from braze.llm.sources.schemes.stored import FLOATS, StoredTensor, stored_tensors
from braze.llm.sources.schemes.weights import QuantizedWeight, gather_weights

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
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
    if (folder / SINGLE_FILE).exists():
        return [folder / SINGLE_FILE]
    if not index.exists():  # AutoGPTQ gives its file a name of its own.
        stem = read_json(folder / QUANTIZE_CONFIG, optional=True).get("model_file_base_name")
        named = [file for file in folder.glob("*.safetensors") if file.stem == stem]
        return named or [folder / SINGLE_FILE]
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise ModelError(f"{index} has no weight_map")
    for name in shards.values():
        if not isinstance(name, str) or Path(name).name != name:
            raise ModelError(f"{index} names {name!r}, which is not a file beside it")
    return [folder / name for name in sorted(set(shards.values()))]


def open_weights(path: Path) -> list[StoredTensor]:
    if not path.exists():
        pickles = [*path.parent.glob("pytorch_model*.bin"), *path.parent.glob("*.pt*")]
        hint = f"Braze never loads pickled weights such as {pickles[0].name}" if pickles else None
        raise MissingFileError(f"the weight file {path} is missing" + (f"; {hint}" if hint else ""))
    return stored_tensors(path)


class SafetensorsCheckpoint(Checkpoint):
    """Tensors whose names start with one of `ignored` are as good as absent.

    The tensors of a quantised layer count as one, with the name that its floats would have.
    """

    def __init__(self, folder: Path, ignored: tuple[str, ...] = ()) -> None:
        config = folder / "config.json"
        configs = {path: stamp(path) for path in (config, folder / QUANTIZE_CONFIG)}
        scheme = find_scheme(config, read_json(config, optional=True))
        stamps, tensors = {path: stamp(path) for path in weight_files(folder)}, {}
        for path in stamps:
            for tensor in open_weights(path):
                name = _PREFIX.sub(lambda found: _PREFIXES[found[0]], tensor.name)
                # Older checkpoints store the rotary frequencies.
                if not name.startswith(ignored) and not name.endswith("inv_freq"):
                    tensors[name] = tensor
        plain, quantized = gather_weights(tensors, scheme)
        self._tensors: dict[str, StoredTensor | QuantizedWeight] = {**plain, **quantized}
        if quantized:  # These say what the codes stand for.
            stamps |= configs
        super().__init__(folder, stamps, self._tensors)
        if scheme and quantized:
            self.scheme = scheme.name
            self.column_multiple = max(each.column_multiple for each in quantized.values())
        # AutoGPTQ gives every layer a bias, of zeros if the model has none.
        for name in (f"{each.removesuffix('weight')}bias" for each in quantized):
            if name in plain and not plain[name].expect(FLOATS).read().any():
                self.unread.discard(name)

    def sizes(self) -> dict[str, tuple[int, int]]:
        return {name: (math.prod(x.shape), x.nbytes) for name, x in self._tensors.items()}

    def read(self, name: str, shape: tuple[int, ...], runs: Sequence[range]) -> torch.Tensor:
        matrix = self.read_matrix(name, shape, runs)
        if isinstance(matrix, torch.Tensor):
            return matrix
        return matrix.dequantize().view(*map(len, runs))

    def read_matrix(self, name: str, shape: tuple[int, ...], runs: Sequence[range]) -> Matrix:
        if name not in self._tensors:
            raise ModelError(f"config.json calls for {name}, which {self.path} does not hold")
        tensor = self._tensors[name]
        if isinstance(tensor, StoredTensor) and tensor.dtype not in FLOATS:
            raise tensor.error(
                f"is stored as {tensor.dtype}, with no scales in a scheme that the config names; "
                f"without them Braze reads {', '.join(FLOATS)}"
            )
        if tensor.shape != shape:
            raise tensor.error(
                f"has shape {list(tensor.shape)}, but config.json implies {list(shape)}"
            )
        self.unread.discard(name)
        return tensor.read(*runs)
