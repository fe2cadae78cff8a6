"""From a model's name to the folder or GGUF file that holds it."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from braze.errors import ArgumentError, MissingFileError, warn_once
from braze.llm.sources.gguf.hub import cached_gguf, fetch_gguf, holds_only_gguf
from braze.llm.sources.gguf.names import model_files
from braze.llm.sources.hub_cache import download, known_snapshot, latest_snapshot, listed_files
from braze.llm.sources.modules import MODULES_FILE, module_files
from braze.llm.sources.safetensors import INDEX_FILE, weight_files

_HUB_NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?::(.+))?", re.ASCII)
_REVISION = re.compile(r"\w[\w.+-]{0,99}(/\w[\w.+-]{0,99}){0,9}")  # It becomes part of a path.
# Only data is fetched unasked, and never a pickle.
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    "preprocessor_config.json",
    "processor_config.json",
    "quantize_config.json",
    MODULES_FILE,
    INDEX_FILE,
]


def locate(
    model: str | os.PathLike[str],
    check: Callable[[Path], object] = lambda _: None,
    *,
    revision: str | None = None,
    with_tokenizer: bool = True,
    with_code: bool = False,
) -> Path:
    """The absolute path of the folder or GGUF file `model`, or else of its copy in the hub cache.

    What that copy lacks is downloaded. `check` is called once with the path, and refuses the model
    by raising. It sees a folder before any weight is downloaded.
    """
    if revision is not None and not _REVISION.fullmatch(revision):
        raise ArgumentError(f"revision must be a branch, a tag or a commit, not {revision!r:.80}")
    if path := _local(model):
        if revision not in (None, "main"):
            raise ArgumentError(f"revision is {revision!r}, but {path} is not a model on the hub")
        path = _model_in(path) if path.is_dir() else path
        check(path)
        return path
    name, tag = _hub_name(model, "model folder or GGUF file")
    file = cached_gguf(name, tag, revision)
    if file is None and tag is None:
        folder = _with_small_files(name, revision)
        if not holds_only_gguf(folder):
            _require(name, folder, ["config.json", *["tokenizer.json"] * with_tokenizer])
            if with_code:
                _fetch(name, folder, _code_files(folder))
            _fetch_modules(name, folder)
            check(folder)
            _fetch(name, folder, [file.name for file in weight_files(folder)])
            return folder
    file = file or fetch_gguf(name, tag, revision)
    check(file)
    return file


def locate_tokenizer(tokenizer: str | os.PathLike[str]) -> Path:
    """The folder `tokenizer`, or else a copy in the hub cache of that model's small files."""
    if path := _local(tokenizer):
        if not path.is_dir():
            raise MissingFileError(f"the tokenizer {path} is a file; give the folder that holds it")
        return path
    name, _ = _hub_name(tokenizer, "tokenizer folder")
    folder = _with_small_files(name, None)
    _require(name, folder, ["tokenizer.json"])
    return folder


def _local(model: str | os.PathLike[str]) -> Path | None:
    try:
        path = Path(model).expanduser()
        is_folder, is_file = path.is_dir(), path.is_file()
    except (OSError, RuntimeError) as error:  # The second is for a `~user` that does not exist.
        raise MissingFileError(f"the model {model!s:.200} cannot be read: {error!s:.200}") from None
    if is_file:
        return path.parent.resolve() / path.name  # A link's other parts are beside the link.
    return path.resolve() if is_folder else None


def _hub_name(model: str | os.PathLike[str], sought: str) -> tuple[str, str | None]:
    """The repository, and the tag of a GGUF file in it."""
    if not isinstance(model, str) or not (found := _HUB_NAME.fullmatch(model)):
        raise MissingFileError(f"there is no {sought} at {Path(model).expanduser()}")
    return found[1], found[2]


def _model_in(folder: Path) -> Path:
    """The folder itself, unless its weights are in GGUF."""
    models = model_files(path.name for path in folder.glob("*.gguf"))
    if not models or any(folder.glob("*.safetensors")):
        return folder
    if len(models) > 1:
        raise MissingFileError(f"{folder} holds several models; give one of {', '.join(models)}")
    return folder / models[0]


def _code_files(snapshot: Path) -> list[str]:
    return [file for file in listed_files(snapshot) or [] if re.fullmatch(r"\w+\.py", file)]


def _fetch(name: str, folder: Path, files: list[str]) -> None:
    if _unfetched(folder, files):
        download(name, files, commit=folder.name)
    _require(name, folder, files)


def _fetch_modules(name: str, folder: Path) -> None:
    """A sentence-transformers model has only some of the files that it may have."""
    if unfetched := _unfetched(folder, module_files(folder)):
        download(name, [*unfetched, MODULES_FILE], commit=folder.name)
        if listed_files(folder) is not None:
            _require(name, folder, _unfetched(folder, unfetched))


def _with_small_files(name: str, revision: str | None) -> Path:
    """A snapshot that holds each of the small files that its commit has."""
    folder = known_snapshot(name, revision)
    if folder is None or not any(folder.glob("*.safetensors")):  # Only weights keep a commit.
        folder = latest_snapshot(name, _SMALL_FILES, revision)
    elif _unfetched(folder, _SMALL_FILES):
        folder = _fill_in(name, folder, revision)
    # The client returns what it has if it cannot reach the hub and has no listing to go by.
    if unknown := [file for file in _unfetched(folder, _SMALL_FILES) if file != INDEX_FILE]:
        warn_once(
            f"the hub cannot be asked whether {name} has {', '.join(unknown)}; "
            "using the cached copy, which does not"
        )
    return folder


def _fill_in(name: str, snapshot: Path, revision: str | None) -> Path:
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
    return download(name, _SMALL_FILES, revision)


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
