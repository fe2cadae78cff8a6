"""From `owner/repo:Q4_K_M` to a file in the hub's cache."""

from pathlib import Path

from braze.errors import MissingFileError, warn_once
from braze.llm.sources.gguf.architectures import check_architecture
from braze.llm.sources.gguf.header import leading_architecture
from braze.llm.sources.gguf.names import model_files, split_parts, tag_of, with_tag
from braze.llm.sources.hub_cache import (
    download,
    known_snapshot,
    latest_snapshot,
    listed_files,
    repository_folder,
)

_LEADING_BYTES = 4096


def holds_only_gguf(snapshot: Path) -> bool:
    """Whether the cache records that the commit has GGUF models and no safetensors."""
    files = listed_files(snapshot) or []
    return bool(model_files(files)) and not any(file.endswith(".safetensors") for file in files)


def cached_gguf(name: str, tag: str | None, revision: str | None) -> Path | None:
    """The model's first part, if one snapshot holds all its parts. The hub is not asked."""
    latest = known_snapshot(name, revision)
    earlier = sorted(repository_folder(name).glob("snapshots/*"), key=lambda s: -s.stat().st_mtime)
    for snapshot in filter(None, [latest] if revision else [latest, *earlier]):
        if tag is None and not holds_only_gguf(snapshot):
            continue
        found = with_tag(_models(snapshot), tag)
        if found and all((snapshot / part).exists() for part in _parts(found[0])):
            return snapshot / _first(name, found)
    return None


def fetch_gguf(name: str, tag: str | None, revision: str | None) -> Path:
    snapshot = latest_snapshot(name, [], revision)
    models = _models(snapshot)
    if not (found := with_tag(models, tag)):
        tags = ", ".join(dict.fromkeys(map(tag_of, models))) or "no GGUF models"
        where = (
            name if listed_files(snapshot) else f"the hub cannot be reached, and the cached {name}"
        )
        raise MissingFileError(f"{where} has no GGUF file for {tag!r:.80}; it has {tags}")
    file = _first(name, found)
    if architecture := leading_architecture(_leading_bytes(name, file, snapshot.name)):
        check_architecture(f"{name}/{file}", architecture)
    snapshot = download(name, _parts(file), commit=snapshot.name).resolve()
    if absent := [part for part in _parts(file) if not (snapshot / part).exists()]:
        raise MissingFileError(f"{absent[0]} of {name} is not in the cache, and the hub gave none")
    return snapshot / file


def _models(snapshot: Path) -> list[str]:
    present = (path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*.gguf"))
    return model_files(listed_files(snapshot) or present)


def _parts(file: str) -> list[str]:
    return split_parts(file) or [file]


def _first(name: str, files: list[str]) -> str:
    if len(files) > 1:
        warn_once(
            f"{len(files)} files of {name} would do; using {files[0]}. To choose another, name it, "
            f"as in {name}:{files[1]}"
        )
    return files[0]


def _leading_bytes(name: str, file: str, commit: str) -> bytes:
    """Empty if they cannot be had. The download that follows says why."""
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    url = hf_hub_url(name, file, revision=commit)
    headers = build_hf_headers() | {"Range": f"bytes=0-{_LEADING_BYTES - 1}"}
    try:
        with get_session().stream("GET", url, headers=headers, timeout=10) as response:
            return next(response.iter_bytes(_LEADING_BYTES), b"")
    except Exception:  # The client lets its HTTP library's own errors through.
        return b""
