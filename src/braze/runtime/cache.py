"""Compiled kernels on disk. Entries are machine code, so nothing doubtful is ever loaded."""

import contextlib
import functools
import hashlib
import os
import re
import stat
import sys
import tempfile
import time
from pathlib import Path

from braze import settings
from braze.errors import warn_once

# An entry is this line, a SHA-256 of key and payload, and the payload.
_FORMAT = b"braze kernel 1\n"
_HEADER_BYTES = len(_FORMAT) + hashlib.sha256().digest_size
# The folder may hold its owner's files too: we touch only names like these.
_OURS = re.compile(r"[0-9a-f]{64}\.kernel(?P<partial>\.\w+\.partial)?")
_ABANDONED_SECONDS = 3600


class KernelCache:
    """Bytes by key, in a folder of capped size that threads and processes may share."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self.folder = folder.absolute()
        self.max_bytes = max_bytes
        self._unsaved: dict[str, bytes] = {}
        self._bytes_until_trim = 0

    def get(self, key: str) -> bytes | None:
        """Return what was put under `key`, or None if it is absent or damaged."""
        if key in self._unsaved:
            return self._unsaved[key]
        path = self._path(key)
        try:
            if not self._is_trusted():
                return None
            entry = _read_private(path)
        except OSError:
            return None
        payload = entry[_HEADER_BYTES:]
        if entry[:_HEADER_BYTES] != _header(key, payload):
            return None
        with contextlib.suppress(OSError):  # A read-only cache still serves.
            os.utime(path)
        return payload

    def put(self, key: str, payload: bytes) -> None:
        """Keep `payload` under `key`: on disk if possible, else in memory."""
        self._unsaved.pop(key, None)
        if self.max_bytes == 0 or not self._save(key, _header(key, payload) + payload):
            self._unsaved[key] = payload

    def _save(self, key: str, entry: bytes) -> bool:
        if len(entry) > self.max_bytes:
            self._warn("is capped below the size of a kernel (BRAZE_CACHE_SIZE)")
            return False
        path = self._path(key)
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not self._is_trusted():
                return False
            _write_atomically(path, entry)
            self._bytes_until_trim -= len(entry)
            if self._bytes_until_trim < 0:
                self._trim(keep=path)
        except OSError as error:
            self._warn(f"cannot be written ({error.strerror})")
            return False
        return True

    def _path(self, key: str) -> Path:
        return self.folder / f"{_digest(key).hex()}.kernel"

    def _is_trusted(self) -> bool:
        if _is_private(self.folder.stat()):
            return True
        self._warn("is not used, since another user owns it or can write to it")
        return False

    def _warn(self, problem: str) -> None:
        warn_once(
            f"The kernel cache {self.folder} {problem}. New kernels are kept in memory, and the "
            "next run compiles them again. BRAZE_CACHE_DIR chooses the folder."
        )

    def _trim(self, keep: Path) -> None:
        """Delete the least recently used entries if the folder is over its cap."""
        entries = self._survey()
        total = sum(size for _, size, _ in entries)
        slack = self.max_bytes // 16  # So that a full cache is not surveyed at every write.
        if total > self.max_bytes:
            for _, size, path in sorted(entries):
                if total > self.max_bytes - slack and path != keep:
                    path.unlink(missing_ok=True)
                    total -= size
        # Other processes write too, so look again well before our own writes would fill it.
        self._bytes_until_trim = min(self.max_bytes - total, slack)

    def _survey(self) -> list[tuple[float, int, Path]]:
        """List each entry's last use, size and path; delete what killed writers left behind."""
        entries = []
        for path in self.folder.iterdir():
            if match := _OURS.fullmatch(path.name):
                with contextlib.suppress(FileNotFoundError):  # Another process got there first.
                    status = path.lstat()
                    if not stat.S_ISREG(status.st_mode):
                        continue
                    if not match["partial"]:
                        entries.append((status.st_mtime, status.st_size, path))
                    elif time.time() - status.st_mtime > _ABANDONED_SECONDS:
                        path.unlink()
        return entries


@functools.cache
def kernel_cache() -> KernelCache:
    """Return the process's cache. The first call fixes its folder and size."""
    fixed = settings.fix("cache_dir", "cache_size")
    return KernelCache(fixed.cache_dir, fixed.cache_size)


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogatepass")).digest()


def _header(key: str, payload: bytes) -> bytes:
    return _FORMAT + hashlib.sha256(_digest(key) + payload).digest()


def _is_private(status: os.stat_result) -> bool:
    if sys.platform == "win32":  # Its modes say nothing of who has access.
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _read_private(path: Path) -> bytes:
    """Return a regular file's bytes if only we can have written them, else nothing."""
    if not stat.S_ISREG(path.lstat().st_mode):
        return b""
    with path.open("rb") as file:
        # Check the open file: the folder could have been swapped since we checked that.
        return file.read() if _is_private(os.fstat(file.fileno())) else b""


def _write_atomically(path: Path, content: bytes) -> None:
    # No fsync: an entry torn by a power cut fails its checksum.
    descriptor, name = tempfile.mkstemp(prefix=f"{path.name}.", suffix=".partial", dir=path.parent)
    partial = Path(name)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
