"""From a model's name to a folder that holds it."""

import glob
import os
import re
from collections.abc import Callable
from pathlib import Path

from braze.errors import BrazeError, MissingFileError, warn_once
from braze.llm.sources.files import read_json
from braze.llm.sources.safetensors import INDEX_FILE, weight_files

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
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


def locate(model: str | os.PathLike[str], check: Callable[[Path], object] | None = None) -> Path:
    """The absolute path of the folder `model`, or else of its copy in the hub cache.

    What that copy lacks is downloaded. `check` is called with the folder before any weight is,
    and refuses the model by raising.
    """
    path = Path(model).expanduser()
    if path.is_dir():
        folder = path.resolve()
        if check:
            check(folder)
        return folder
    if path.exists():
        raise MissingFileError(f"{path} is a file; give the folder that holds config.json")
    if not isinstance(model, str) or not _HUB_NAME.fullmatch(model):
        raise MissingFileError(f"there is no model folder at {path}")

    folder = _with_small_files(model)
    if check:
        check(folder)
    _require(model, folder, ["config.json", "tokenizer.json"])
    weights = [file.name for file in weight_files(folder)]
    if _unfetched(folder, weights):
        _download(model, weights, commit=folder.name)
    _require(model, folder, weights)
    return folder


def _with_small_files(name: str) -> Path:
    """A snapshot that holds each of the small files that its commit has."""
    folder = _cached_snapshot(name)
    if folder is None:
        folder = _download(name, _SMALL_FILES)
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
        return _download(name, _SMALL_FILES, commit=snapshot.name)
    except MissingFileError as error:
        if not isinstance(error.__cause__, RevisionNotFoundError):
            raise MissingFileError(
                f"the cached copy of {name} lacks {', '.join(_unfetched(snapshot, _SMALL_FILES))}; "
                f"to use it as it is, give the folder {snapshot}. "
                f"The download failed: {error.__cause__}"
            ) from error
    warn_once(f"the hub no longer has the cached commit of {name}; fetching the latest")
    return _download(name, _SMALL_FILES)


def _cached_snapshot(name: str) -> Path | None:
    """The cache's snapshot, if it has weights: only those are a reason to stay at its commit."""
    from huggingface_hub import constants  # The rest of the client is slow to import.

    repository = Path(constants.HF_HUB_CACHE, "--".join(["models", *name.split("/")]))
    reference = repository / "refs" / "main"
    if not reference.is_file():
        return None
    folder = (repository / "snapshots" / reference.read_text().strip()).resolve()
    return folder if any(folder.glob("*.safetensors")) else None


def _unfetched(snapshot: Path, files: list[str]) -> list[str]:
    """Those of `files` that are absent, unless the cache records that the commit lacks them too."""
    repository, commit = snapshot.parents[1], snapshot.name
    try:
        listed = read_json(repository / "trees" / f"{commit}.json")["files"]
    except (BrazeError, KeyError):  # Tools that fetch file by file leave a marker for each 404.
        listed = [file for file in files if not (repository / ".no_exist" / commit / file).exists()]
    return [file for file in files if file in listed and not (snapshot / file).exists()]


def _require(name: str, snapshot: Path, files: list[str]) -> None:
    absent = [file for file in files if not (snapshot / file).exists()]
    if _unfetched(snapshot, absent):
        raise MissingFileError(f"the hub cannot be reached, and {snapshot} lacks {absent[0]}")
    if absent:
        raise MissingFileError(f"{name} has no {absent[0]}, which Braze needs")


def _download(name: str, files: list[str], commit: str | None = None) -> Path:
    from huggingface_hub import snapshot_download

    patterns = [glob.escape(file) for file in files]
    try:
        return Path(snapshot_download(name, revision=commit, allow_patterns=patterns))
    except Exception as error:  # The client lets its HTTP library's own errors through.
        raise MissingFileError(
            f"{name} is not a folder, and could not be fetched from the Hugging Face hub: {error}"
        ) from error
