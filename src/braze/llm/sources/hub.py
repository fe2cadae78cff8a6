"""From a model's name to the folder or GGUF file that holds it."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from braze.errors import MissingFileError, warn_once
from braze.llm.sources.gguf.hub import cached_gguf, fetch_gguf, holds_only_gguf
from braze.llm.sources.gguf.names import model_files
from braze.llm.sources.hub_cache import download, latest_snapshot, listed_files, main_snapshot
from braze.llm.sources.safetensors import INDEX_FILE, weight_files

_HUB_NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?::(.+))?", re.ASCII)
# Only data is ever fetched: no pickle and no code.
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    "quantize_config.json",
    INDEX_FILE,
]


def locate(model: str | os.PathLike[str], check: Callable[[Path], object] = lambda _: None) -> Path:
    """The absolute path of the folder or GGUF file `model`, or else of its copy in the hub cache.

    What that copy lacks is downloaded. `check` is called once with the path, and refuses the model
    by raising. It sees a folder before any weight is downloaded.
    """
    try:
        path = Path(model).expanduser()
        is_folder, is_file = path.is_dir(), path.is_file()
    except (OSError, RuntimeError) as error:  # The second is for a `~user` that does not exist.
        raise MissingFileError(f"the model {model!s:.200} cannot be read: {error!s:.200}") from None
    if is_folder:
        path = _model_in(path.resolve())
    elif is_file:
        path = path.parent.resolve() / path.name  # A link's other parts are beside the link.
    elif not isinstance(model, str) or not (found := _HUB_NAME.fullmatch(model)):
        raise MissingFileError(f"there is no model folder or GGUF file at {path}")
    else:
        name, tag = found.groups()
        return _from_hub(name, tag, check)
    check(path)
    return path


def _model_in(folder: Path) -> Path:
    """The folder itself, unless its weights are in GGUF."""
    models = model_files(path.name for path in folder.glob("*.gguf"))
    if not models or any(folder.glob("*.safetensors")):
        return folder
    if len(models) > 1:
        raise MissingFileError(f"{folder} holds several models; give one of {', '.join(models)}")
    return folder / models[0]


def _from_hub(name: str, tag: str | None, check: Callable[[Path], object]) -> Path:
    file = cached_gguf(name, tag)
    if file is None and tag is None:
        folder = _with_small_files(name)
        if not holds_only_gguf(folder):
            check(folder)
            _fetch_weights(name, folder)
            return folder
    file = file or fetch_gguf(name, tag)
    check(file)
    return file


def _fetch_weights(name: str, folder: Path) -> None:
    _require(name, folder, ["config.json", "tokenizer.json"])
    weights = [file.name for file in weight_files(folder)]
    if _unfetched(folder, weights):
        download(name, weights, commit=folder.name)
    _require(name, folder, weights)


def _with_small_files(name: str) -> Path:
    """A snapshot that holds each of the small files that its commit has."""
    folder = _cached_snapshot(name)
    if folder is None:
        folder = latest_snapshot(name, _SMALL_FILES)
    elif _unfetched(folder, _SMALL_FILES):
        folder = _fill_in(name, folder)
    # The client returns what it has if it cannot reach the hub and has no listing to go by.
    if unknown := [file for file in _unfetched(folder, _SMALL_FILES) if file != INDEX_FILE]:
        warn_once(
            f"the hub cannot be asked whether {name} has {', '.join(unknown)}; "
            "using the cached copy, which does not"
        )
    return folder


def _fill_in(name: str, snapshot: Path) -> Path:
    """Fetch the small files from the commit that the cached weights are of."""
    from huggingface_hub.errors import RevisionNotFoundError

    try:
        return download(name, _SMALL_FILES, commit=snapshot.name)
    except MissingFileError as error:
        if not isinstance(error.__cause__, RevisionNotFoundError):
            raise MissingFileError(
                f"the cached copy of {name} lacks {', '.join(_unfetched(snapshot, _SMALL_FILES))}; "
                f"to use it as it is, give the folder {snapshot}. "
                f"The download failed: {error.__cause__}"
            ) from error
    warn_once(f"the hub no longer has the cached commit of {name}; fetching the latest")
    return download(name, _SMALL_FILES)


def _cached_snapshot(name: str) -> Path | None:
    """The cache's snapshot, if it has weights: only those are a reason to stay at its commit."""
    folder = main_snapshot(name)
    return folder if folder and any(folder.glob("*.safetensors")) else None


def _unfetched(snapshot: Path, files: list[str]) -> list[str]:
    """Those of `files` that are absent, unless the cache records that the commit lacks them too."""
    repository, commit = snapshot.parents[1], snapshot.name
    listed = listed_files(snapshot)
    if listed is None:  # Tools that fetch file by file leave a marker for each 404.
        listed = [file for file in files if not (repository / ".no_exist" / commit / file).exists()]
    return [file for file in files if file in listed and not (snapshot / file).exists()]


def _require(name: str, snapshot: Path, files: list[str]) -> None:
    absent = [file for file in files if not (snapshot / file).exists()]
    if _unfetched(snapshot, absent):
        raise MissingFileError(f"the hub cannot be reached, and {snapshot} lacks {absent[0]}")
    if absent:
        raise MissingFileError(f"{name} has no {absent[0]}, which Braze needs")
