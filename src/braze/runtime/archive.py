"""A cache as one ZIP file: its entries, and a manifest of them and of what they were made for."""

import json
import os
import secrets
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from braze.errors import ArgumentError, BrazeError, MissingFileError
from braze.runtime.cache import KernelCache, is_sound

_MANIFEST = "manifest.json"
_MANIFEST_BYTES_PER_ENTRY = 128
# What zipfile and json raise on a file that is not as they expect.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, OSError, RuntimeError, ValueError)


def write(cache: KernelCache, path: Path, origin: Mapping[str, str]) -> int:
    """Replace `path` with the cache's sound entries, and return how many there are."""
    target = Path(os.path.realpath(path))  # A link is followed, not replaced.
    partial = target.parent / f"{secrets.token_hex(8)}.partial"
    names = []
    try:
        if target.exists() and not target.is_file():
            raise ArgumentError(f"{path} cannot be written (it is not a regular file).")
        with zipfile.ZipFile(partial, "x", zipfile.ZIP_DEFLATED) as archive:
            for name, content, _ in cache.files():
                archive.writestr(name, content)
                names.append(name)
            archive.writestr(_MANIFEST, json.dumps({"origin": origin, "entries": names}))
        partial.replace(target)
    except OSError as error:
        raise ArgumentError(f"{path} cannot be written ({error.strerror}).") from error
    finally:
        with suppress(OSError):
            partial.unlink()
    return len(names)


def read(cache: KernelCache, path: Path, origin: Mapping[str, str]) -> int:
    """Add the file's entries to the cache, all or none, and return how many there are."""
    with _refusing_damage(path):
        if not path.is_file():
            raise MissingFileError(f"There is no file {path}.")
        archive = zipfile.ZipFile(path)
    with archive:
        with _refusing_damage(path):
            names = _listed_entries(archive, origin, cache.max_bytes)
        for _ in _entries(archive, names):  # A bad file must not so much as create the folder.
            pass
        cache.adopt(_entries(archive, names))
    return len(names)


def _listed_entries(archive: zipfile.ZipFile, origin: Mapping[str, str], most: int) -> list[str]:
    names = [name for name in archive.namelist() if name != _MANIFEST]
    with archive.open(_MANIFEST) as file:
        manifest = json.loads(file.read((len(names) + 32) * _MANIFEST_BYTES_PER_ENTRY))
    if not isinstance(manifest, dict) or not isinstance(manifest.get("origin"), dict):
        raise ValueError("its manifest does not say where it was made")
    for fact, ours in origin.items():
        if (theirs := manifest["origin"].get(fact)) != ours:
            raise ArgumentError(f"{archive.filename} was made for {fact} {theirs}, not {ours}.")
    if manifest.get("entries") != names:
        raise ValueError("it does not hold the entries that its manifest lists")
    if (total := sum(archive.getinfo(name).file_size for name in names)) > most:
        raise ArgumentError(
            f"{archive.filename} holds {total:,} bytes, but BRAZE_CACHE_SIZE allows {most:,}."
        )
    return names


def _entries(archive: zipfile.ZipFile, names: list[str]) -> Iterator[tuple[str, bytes]]:
    for name in names:
        with _refusing_damage(archive.filename), archive.open(name) as file:
            content = file.read(archive.getinfo(name).file_size)
            if not is_sound(name, content):
                raise ValueError(f"{name!r} is not a sound entry")
        yield name, content


@contextmanager
def _refusing_damage(path: object) -> Iterator[None]:
    try:
        yield
    except BrazeError:
        raise
    except _DAMAGE as error:
        raise ArgumentError(f"{path} is damaged, or is not an exported cache: {error}") from error
