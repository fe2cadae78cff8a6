"""Packed weights on disk. An entry is mapped into memory, so processes share one copy."""

import contextlib
import hashlib
import json
import os
import shutil
import stat
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

import torch

from braze import settings
from braze.errors import warn_once
from braze.runtime.arithmetic import round_up
from braze.runtime.cache import UNTRUSTED, CacheFolder, Entry
from braze.runtime.mapping import FileMapping
from braze.runtime.memory import HUGE_PAGE
from braze.runtime.processor import compute_units
from braze.system.files import is_in_use, is_private, remove_unless_in_use

# An entry is its tensors' bytes, a JSON manifest, the manifest's SHA-256, and where it starts.
_DIGEST_BYTES, _OFFSET_BYTES = 32, 8
_LARGEST_MANIFEST = 64 << 20
_TENSOR_ALIGNMENT = 4096
# Each block has a CRC. Linux gives huge pages only to writes that cover them whole.
_BLOCK = 4 * HUGE_PAGE
_DEFAULT_MAX_BYTES = 128 << 30


class WeightCache(CacheFolder):
    """Tensors by key. `max_bytes` of None leaves half of the disk's room free.

    A file is never changed once it has its name, only replaced or unlinked, which a process that
    has it mapped does not notice. Windows allows neither while one has.
    """

    title, suffix = "weight cache", "weights"

    def __init__(self, folder: Path, max_bytes: int | None) -> None:
        super().__init__(folder)
        self.max_bytes = max_bytes

    def get(self, key: str, origin: str) -> tuple[Any, list[torch.Tensor]] | None:
        """The contents and tensors under `key`, if they are intact and were made from `origin`."""
        path = self._path(key)
        try:
            if not self._is_trusted():
                return None
            self._survey()  # A killed writer leaves gigabytes.
            with _opened(path) as (file, manifest):
                if (manifest["key"], manifest["origin"]) != (key, origin):
                    return None
                mapping = FileMapping(file)
        except (OSError, ValueError):
            return None
        if _checksums(memoryview(mapping)[: manifest["nbytes"]]) != manifest["checksums"]:
            return None
        with contextlib.suppress(OSError):  # A read-only cache still serves.
            os.utime(path)
        data = mapping.tensor()
        return manifest["contents"], [
            data[start:stop].view(getattr(torch, dtype)).view(shape)
            for start, stop, dtype, shape in manifest["tensors"]
        ]

    def put(
        self, key: str, origin: str, label: str, contents: Any, tensors: Sequence[torch.Tensor]
    ) -> bool:
        """Replace the entry with these JSON values and dense tensors. Returns whether it could."""
        places, nbytes = [], 0
        for tensor in tensors:
            dtype = str(tensor.dtype).removeprefix("torch.")
            places.append((nbytes, nbytes + tensor.nbytes, dtype, tensor.shape))
            nbytes += round_up(tensor.nbytes, _TENSOR_ALIGNMENT)
        manifest = {"key": key, "origin": origin, "label": label, "nbytes": nbytes}
        manifest |= {"contents": contents, "tensors": places}
        path = self._path(key)
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not self._is_trusted() or not self._make_room(path, nbytes):
                return False
            descriptor, partial = tempfile.mkstemp(".partial", f"{path.name}.", self.folder)
            try:
                with os.fdopen(descriptor, "wb") as file:
                    _write(file, manifest, tensors)
                Path(partial).replace(path)  # No fsync: a torn entry fails its checksums.
            finally:
                Path(partial).unlink(missing_ok=True)
        except OSError as error:
            cause = "an older entry is in use" if is_in_use(error) else error.strerror
            self._warn(f"cannot be written ({cause})")
            return False
        return True

    def entries(self) -> list[Entry]:
        """List the entries whose manifest is sound. Tensors are checked when they are used."""
        entries = []
        with self._or_error("read"):
            for last_used, size, path in self._survey() if self._exists() else ():
                with contextlib.suppress(OSError, ValueError), _opened(path) as (_, manifest):
                    entries.append(Entry("weights", manifest["label"], size, last_used))
        return sorted(entries)

    def _make_room(self, path: Path, nbytes: int) -> bool:
        """Delete the least recently used entries until `path` fits, unless it never would."""
        entries, limit = self._survey(), self.max_bytes
        if limit is None:
            room = shutil.disk_usage(self.folder).free + sum(size for _, size, _ in entries)
            limit = min(room // 2, _DEFAULT_MAX_BYTES)
        if nbytes > limit:
            self._warn(
                f"may take {limit / 1e6:,.1f} MB (BRAZE_WEIGHT_CACHE_SIZE), but the model needs "
                f"{nbytes / 1e6:,.1f} MB"
            )
            return False
        others = sorted(entry for entry in entries if entry[2] != path)
        total = nbytes + sum(size for _, size, _ in others)
        for _, size, other in others:
            if total > limit and remove_unless_in_use(other):
                total -= size
        if total > limit:
            self._warn("is full of entries that are in use (BRAZE_WEIGHT_CACHE_SIZE)")
        return total <= limit

    def _warn(self, problem: str) -> None:
        warn_once(
            f"The weight cache {self.folder} {problem}. The next start packs the weights again. "
            "BRAZE_CACHE_DIR chooses the folder."
        )


def weight_cache() -> WeightCache:
    """The cache that the settings give. A kernel cache of size 0 means that nothing is written."""
    fixed = settings.fix("cache_dir", "cache_size")
    size = fixed.weight_cache_size
    return WeightCache(fixed.cache_dir, 0 if size is None and not fixed.cache_size else size)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tuple[BinaryIO, dict[str, Any]]]:
    """An entry and its manifest. ValueError if that is damaged, or others can have written it."""
    if not stat.S_ISREG(path.lstat().st_mode):
        raise ValueError(f"{path} is not a regular file")
    with path.open("rb") as file:
        if not is_private(os.fstat(file.fileno())):
            raise ValueError(f"{path} {UNTRUSTED}")
        end = file.seek(-_DIGEST_BYTES - _OFFSET_BYTES, os.SEEK_END)
        digest, start = file.read(_DIGEST_BYTES), int.from_bytes(file.read(_OFFSET_BYTES))
        file.seek(min(max(start, end - _LARGEST_MANIFEST), end))
        text = file.read(end - file.tell())
        if hashlib.sha256(text).digest() != digest:
            raise ValueError(f"{path} is damaged")
        yield file, json.loads(text)


def _write(file: BinaryIO, manifest: dict[str, Any], tensors: Iterable[torch.Tensor]) -> None:
    checksums = []
    for block in _blocks(tensors):
        checksums.append(zlib.crc32(block))
        file.write(block)
    text, start = json.dumps(manifest | {"checksums": checksums}).encode(), file.tell()
    file.write(text + hashlib.sha256(text).digest() + start.to_bytes(_OFFSET_BYTES))


def _blocks(tensors: Iterable[torch.Tensor]) -> Iterator[memoryview]:
    """The tensors' padded bytes, a block at a time. Each is valid until the next is asked for."""
    block, used = memoryview(bytearray(_BLOCK)), 0
    for tensor in tensors:
        data = tensor.flatten().view(torch.uint8).numpy().data
        for rest in (data, memoryview(bytes(-len(data) % _TENSOR_ALIGNMENT))):
            done = 0
            while count := min(len(rest) - done, _BLOCK - used):
                block[used : used + count] = rest[done : done + count]
                done, used = done + count, (used + count) % _BLOCK
                if used == 0:
                    yield block
    if used:
        yield block[:used]


def _checksums(data: memoryview) -> list[int]:
    blocks = (data[start : start + _BLOCK] for start in range(0, len(data), _BLOCK))
    with ThreadPoolExecutor(compute_units()) as pool:
        return list(pool.map(zlib.crc32, blocks))
