"""The Hugging Face hub's cache on disk, and the call that fills it."""

import glob
from pathlib import Path
from typing import Any

from braze.errors import BrazeError, MissingFileError
from braze.llm.progress import download_bar
from braze.llm.sources.files import read_json


def repository_folder(name: str) -> Path:
    from huggingface_hub import constants  # The rest of the client is slow to import.

    return Path(constants.HF_HUB_CACHE, "--".join(["models", *name.split("/")])).resolve()


def known_snapshot(name: str, revision: str | None) -> Path | None:
    """The folder of the commit that `revision`, or else main, was when the hub was last asked."""
    repository, revision = repository_folder(name), revision or "main"
    reference = repository / "refs" / revision
    commit = reference.read_text().strip() if reference.is_file() else revision
    return folder if (folder := repository / "snapshots" / commit).is_dir() else None


def listed_files(snapshot: Path) -> list[str] | None:
    """Every file of the snapshot's commit, fetched or not, if the cache has a record of them."""
    listing = _listing(snapshot)
    return None if listing is None else list(listing)


def latest_snapshot(name: str, files: list[str], revision: str | None) -> Path:
    """Asks the hub for its latest commit, records that commit's listing, and fetches `files`."""
    # Every repository has this one, and the client complains if nothing matches.
    return download(name, [*files, ".gitattributes"], revision)


def download(name: str, files: list[str], commit: str | None = None) -> Path:
    from huggingface_hub import snapshot_download

    patterns = [glob.escape(file) for file in files]
    try:
        with download_bar(name, _unfetched_bytes(name, files, commit)) as bar:
            folder = snapshot_download(
                name, revision=commit, allow_patterns=patterns, tqdm_class=bar
            )
        return Path(folder)
    except Exception as error:  # The client lets its HTTP library's own errors through.
        raise MissingFileError(
            f"{name} is not a folder or file, and could not be fetched from the Hugging Face hub: "
            f"{error}"
        ) from error


def _listing(snapshot: Path) -> dict[str, Any] | None:
    try:
        return dict(read_json(snapshot.parents[1] / "trees" / f"{snapshot.name}.json")["files"])
    except (BrazeError, KeyError):
        return None


def _unfetched_bytes(name: str, files: list[str], commit: str | None) -> int:
    """The client learns a file's size only when its turn comes, so its own total keeps growing."""
    if commit is None or (snapshot := known_snapshot(name, commit)) is None:
        return 0
    listing = _listing(snapshot) or {}
    unfetched = (file for file in files if file in listing and not (snapshot / file).exists())
    return sum(listing[file].get("size", 0) for file in unfetched)
