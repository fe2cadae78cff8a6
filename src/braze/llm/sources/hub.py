"""From a model's name to a folder that holds it."""

import os
import re
from pathlib import Path

from braze.errors import MissingFileError
from braze.llm.models import read_config
from braze.llm.sources.checkpoint import INDEX_FILE, weight_files

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
# Only data is ever fetched: no pickle and no code.
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    INDEX_FILE,
]


def locate(model: str | os.PathLike[str]) -> Path:
    """The folder `model`, or else the hub cache's copy of it, downloaded if need be."""
    path = Path(model).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise MissingFileError(f"{path} is a file; give the folder that holds config.json")
    if not isinstance(model, str) or not _HUB_NAME.fullmatch(model):
        raise MissingFileError(f"there is no model folder at {path}")
    return _cached(model) or _download(model)


def _cached(name: str) -> Path | None:
    """A complete copy in the hub cache. The client takes longer to import than this to run."""
    from huggingface_hub import constants

    repository = Path(constants.HF_HUB_CACHE, "--".join(["models", *name.split("/")]))
    reference = repository / "refs" / "main"
    if not reference.is_file():
        return None
    folder = repository / "snapshots" / reference.read_text().strip()
    needed = [folder / "config.json", folder / "tokenizer.json", *weight_files(folder)]
    return folder if all(file.exists() for file in needed) else None


def _download(name: str) -> Path:
    # Weights come last, so their presence marks a finished download, and a model that
    # Braze cannot run is refused before they are fetched.
    folder = _fetch(name, _SMALL_FILES)
    read_config(folder)
    return _fetch(name, [file.relative_to(folder).as_posix() for file in weight_files(folder)])


def _fetch(name: str, files: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=files))
    except Exception as error:  # The client lets its HTTP library's own errors through.
        raise MissingFileError(
            f"{name} is not a folder, and could not be fetched from the Hugging Face hub: {error}"
        ) from error
