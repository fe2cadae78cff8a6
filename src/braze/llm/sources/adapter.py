"""LoRA adapters in PEFT's format: finding one, checking it against the model, and reading it."""

import hashlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from braze.errors import MissingFileError, ModelError, OutOfMemoryError
from braze.llm.progress import download_bar
from braze.llm.sources.adapter_config import AdapterConfig, read_adapter_config
from braze.runtime.devices import free_bytes

CONFIG_FILE, WEIGHTS_FILE = FILES = "adapter_config.json", "adapter_model.safetensors"
_FACTOR = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")
_LANGUAGE_MODEL = re.compile(r"^(language_model\.model|model\.language_model)\.")
_FLOATS = ("F32", "F16", "BF16")

LayerShapes = Mapping[str, tuple[int, int]]
"""The outputs and inputs of each linear layer that takes adapters, by name."""

Factors = dict[str, tuple[torch.Tensor, torch.Tensor]]
"""For each layer, in float32: A [rank, in], and B transposed and times its scale [rank, out]."""


@dataclass(frozen=True, eq=False)
class Adapter:
    factors: Factors
    digest: bytes  # of the factors, so it stands for what the adapter does
    nbytes: int


def locate_adapter(name: str | os.PathLike[str]) -> Path:
    """The folder `name`, or else the hub's copy, which is downloaded if it is not in the cache."""
    try:
        path = Path(name).expanduser()
        if path.is_dir():
            return path.resolve()
    except (OSError, RuntimeError) as error:  # The second is for a `~user` that does not exist.
        raise MissingFileError(f"the adapter folder {name} cannot be read: {error}") from None
    if path.exists():
        raise MissingFileError(f"{path} is a file; give the folder that holds {CONFIG_FILE}")
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        raise MissingFileError(f"there is no adapter folder at {path}")
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    try:
        cached = [try_to_load_from_cache(name, file) for file in FILES]
        if all(isinstance(each, str) for each in cached):
            return Path(str(cached[0])).parent
        with download_bar(name) as bar:
            return Path(snapshot_download(name, allow_patterns=list(FILES), tqdm_class=bar))
    except Exception as error:  # The client lets its HTTP library's own errors through.
        raise MissingFileError(
            f"the adapter {name} is not a folder, and could not be fetched from the hub: {error}"
        ) from error


def read_adapter(folder: Path, layers: LayerShapes) -> Adapter:
    config, path = read_adapter_config(folder / CONFIG_FILE), folder / WEIGHTS_FILE
    if not path.exists():
        pickle = path.with_suffix(".bin")
        hint = f"; Braze never loads pickled weights such as {pickle.name}" * pickle.exists()
        raise MissingFileError(f"{path} is missing{hint}")
    factors: Factors = {}
    try:
        with safe_open(path, framework="pt", backend="pread") as file:
            modules = _checked_modules(file, path, config, layers)
            nbytes = sum(4 * config.rank(modules[name]) * sum(layers[name]) for name in modules)
            if 2 * nbytes > (free := free_bytes(torch.device("cpu"))):  # The layers take a copy.
                raise OutOfMemoryError(
                    f"{path} needs {2 * nbytes / 1e6:,.1f} MB, but {free / 1e6:,.1f} MB is free"
                )
            for name, module in modules.items():
                a, b = (file.get_tensor(key).detach().float() for key in _keys(module))
                factors[name] = a, (b.T * config.scale(module)).contiguous()
    except (SafetensorError, OSError) as error:
        raise ModelError(f"{path} is truncated or damaged: {error}") from None
    digest = hashlib.sha256()
    for name, pair in sorted(factors.items()):
        digest.update(f"{name} {len(pair[0])}\n".encode())
        for factor in pair:
            if not all(extreme.isfinite() for extreme in factor.aminmax()):
                raise ModelError(f"{path}: the update of {name} holds NaN or infinity")
            digest.update(factor.numpy().data)
    return Adapter(factors, digest.digest(), nbytes)


def _keys(module: str) -> list[str]:
    return [f"base_model.model.{module}.lora_{factor}.weight" for factor in "AB"]


def _checked_modules(
    file: Any, path: Path, config: AdapterConfig, layers: LayerShapes
) -> dict[str, str]:
    """The file's name for each layer that it adapts. Only the header is read."""
    keys, modules = set(file.keys()), dict[str, str]()
    for key in sorted(keys):
        module = found[1] if (found := _FACTOR.fullmatch(key)) else ""
        name = _LANGUAGE_MODEL.sub("model.", module)
        if name not in layers or modules.setdefault(name, module) != module:
            raise ModelError(
                f"{path}: {key:.200} fits no layer of this model. Braze takes lora_A and lora_B "
                "for the linear layers of attention and of dense MLPs, and nothing for biases, "
                "embeddings, lm_head, routers, experts, kv_b_proj or a vision tower"
            )
    if not modules:
        raise ModelError(f"{path} holds no tensors")
    for name, module in modules.items():
        if not config.targets(module):
            raise ModelError(f"{path} adapts {module}, which {CONFIG_FILE} does not target")
        (outputs, inputs), rank = layers[name], config.rank(module)
        for key, shape in zip(_keys(module), ([rank, inputs], [outputs, rank]), strict=True):
            if key not in keys:
                raise ModelError(f"{path} lacks {key}")
            header = file.get_slice(key)
            if header.get_dtype() not in _FLOATS:
                raise ModelError(f"{path}: {key} is {header.get_dtype()}, not one of {_FLOATS}")
            if header.get_shape() != shape:
                raise ModelError(
                    f"{path}: {key} has shape {header.get_shape()}, but this model and the rank "
                    f"in {CONFIG_FILE} imply {shape}"
                )
    return modules
