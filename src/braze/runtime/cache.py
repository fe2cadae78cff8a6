"""Kernels, tunings and plans on disk. Some are machine code, so nothing doubtful is loaded."""

import contextlib
import functools
import hashlib
import os
import re
import stat
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import ClassVar, NamedTuple

from braze import settings
from braze.errors import StateError, warn_once
from braze.system.files import is_in_use, is_private, remove_unless_in_use

# An entry is this line, a SHA-256 of its key and the rest, a label line, and the payload.
_FORMAT = b"braze kernel 2\n"
_HEADER_BYTES = len(_FORMAT) + hashlib.sha256().digest_size
# The folder may hold its owner's files too: we touch only names like these.
_OURS = re.compile(r"[0-9a-f]{64}\.(?P<suffix>kernel|weights)(?P<partial>\.\w+\.partial)?")
_ABANDONED_SECONDS = 3600
UNTRUSTED = "is not used, since another user owns it or can write to it"


class Entry(NamedTuple):
    """Something in the cache: a kernel, a tuning, a plan, or a model's packed weights."""

    kind: str
    name: str
    nbytes: int
    last_used: float  # Seconds since the epoch.


class CacheFolder(ABC):
    """The files of one suffix, in a folder that only we can write to."""

    title: ClassVar[str]
    suffix: ClassVar[str]

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()

    def clear(self) -> int:
        """Delete every entry, sound or not, and return how many there were."""
        with self._or_error("cleared"):
            entries = self._survey(abandoned_after=0) if self._exists() else []
            kept = [path for _, _, path in entries if not remove_unless_in_use(path)]
        if kept:
            raise StateError(
                f"The {self.title} {self.folder} still has {len(kept)} of its {len(entries)} "
                "entries, which are in use or read-only. Close what has loaded them, and try again."
            )
        return len(entries)

    @abstractmethod
    def _warn(self, problem: str) -> None:
        """Say once what is wrong with the folder, and what follows from that."""

    def _exists(self) -> bool:
        """Whether there is a folder. It is an error if there is one that cannot be trusted."""
        if self.folder.exists() and not is_private(self.folder.stat()):
            raise StateError(f"The {self.title} {self.folder} {UNTRUSTED}.")
        return self.folder.exists()

    @contextlib.contextmanager
    def _or_error(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            problem = f"The {self.title} {self.folder} cannot be {verb} ({error.strerror})."
            raise StateError(problem) from error

    def _path(self, key: str) -> Path:
        return self.folder / f"{_digest(key).hex()}.{self.suffix}"

    def _is_trusted(self) -> bool:
        if is_private(self.folder.stat()):
            return True
        self._warn(UNTRUSTED)
        return False

    def _survey(self, abandoned_after: float = _ABANDONED_SECONDS) -> list[tuple[float, int, Path]]:
        """List each entry's last use, size and path; delete what killed writers left behind."""
        entries = []
        for path in self.folder.iterdir():
            if (match := _OURS.fullmatch(path.name)) and match["suffix"] == self.suffix:
                with contextlib.suppress(FileNotFoundError):  # Another process got there first.
                    status = path.lstat()
                    if not stat.S_ISREG(status.st_mode):
                        continue
                    if not match["partial"]:
                        entries.append((status.st_mtime, status.st_size, path))
                    elif time.time() - status.st_mtime >= abandoned_after:
                        remove_unless_in_use(path)
        return entries


class KernelCache(CacheFolder):
    """Bytes by key, in a folder of capped size that threads and processes may share."""

    title, suffix = "kernel cache", "kernel"

    def __init__(self, folder: Path, max_bytes: int) -> None:
        super().__init__(folder)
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
        if not is_sound(path.name, entry):
            return None
        with contextlib.suppress(OSError):  # A read-only cache still serves.
            os.utime(path)
        return entry[_HEADER_BYTES:].partition(b"\n")[2]

    def put(self, key: str, payload: bytes, kind: str = "kernel", name: str = "") -> None:
        """Keep `payload` under `key`: on disk if possible, else in memory.

        `kind`, one word, and `name` are for listings.
        """
        self._unsaved.pop(key, None)
        body = " ".join([kind, *name.split()]).encode(errors="replace") + b"\n" + payload
        if self.max_bytes == 0 or not self._save(key, _header(_digest(key), body) + body):
            self._unsaved[key] = payload

    def entries(self) -> list[Entry]:
        """List the sound entries on disk."""
        entries = []
        for _, content, last_used in self.files():
            label = content[_HEADER_BYTES:].partition(b"\n")[0].decode(errors="replace")
            kind, _, name = label.partition(" ")
            entries.append(Entry(kind, name, len(content), last_used))
        return sorted(entries)

    def files(self) -> Iterator[tuple[str, bytes, float]]:
        """Yield each sound entry's file name, content and last use."""
        with self._or_error("read"):
            for last_used, _, path in self._survey() if self._exists() else ():
                with contextlib.suppress(FileNotFoundError):
                    if is_sound(path.name, content := _read_private(path)):
                        yield path.name, content, last_used

    def adopt(self, files: Iterable[tuple[str, bytes]]) -> None:
        """Add another cache's sound files. None appears until all have been read and written."""
        staged: dict[Path, Path] = {}
        with self._or_error("written"):
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._exists()
            try:
                for name, content in files:
                    staged[_write_partial(self.folder / name, content)] = self.folder / name
                for partial, path in staged.items():
                    partial.replace(path)
            finally:
                for partial in staged:
                    partial.unlink(missing_ok=True)
            self._trim(keep=set(staged.values()))

    def clear(self) -> int:
        self._unsaved.clear()
        return super().clear()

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
                self._trim(keep={path})
        except OSError as error:
            if not is_in_use(error):  # Another process has just made this entry, and reads it.
                self._warn(f"cannot be written ({error.strerror})")
            return False
        return True

    def _warn(self, problem: str) -> None:
        warn_once(
            f"The kernel cache {self.folder} {problem}. New kernels are kept in memory, and the "
            "next run compiles them again. BRAZE_CACHE_DIR chooses the folder."
        )

    def _trim(self, keep: set[Path]) -> None:
        """Delete the least recently used entries if the folder is over its cap."""
        entries = self._survey()
        total = sum(size for _, size, _ in entries)
        slack = self.max_bytes // 16  # So that a full cache is not surveyed at every write.
        if total > self.max_bytes:
            for _, size, path in sorted(entries):
                if total <= self.max_bytes - slack:
                    break
                if path not in keep and remove_unless_in_use(path):
                    total -= size
        # Other processes write too, so look again well before our own writes would fill it.
        self._bytes_until_trim = min(self.max_bytes - total, slack)


@functools.cache
def kernel_cache() -> KernelCache:
    """Return the process's cache. The first call fixes its folder and size."""
    fixed = settings.fix("cache_dir", "cache_size")
    return KernelCache(fixed.cache_dir, fixed.cache_size)


@functools.cache
def source_digest(*packages: str) -> str:
    """Identify the source of some of Braze's folders, for the key of what was made from it."""
    digest = hashlib.sha256()
    for package in packages:
        for path in sorted((Path(__file__).parents[1] / package).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def is_sound(file_name: str, entry: bytes) -> bool:
    """Whether this is an entry's name, and `entry` is whole and was written under it."""
    match = _OURS.fullmatch(file_name)
    if match is None or match["partial"] or match["suffix"] != KernelCache.suffix:
        return False
    key_digest = bytes.fromhex(file_name.removesuffix(".kernel"))
    return entry[:_HEADER_BYTES] == _header(key_digest, entry[_HEADER_BYTES:])


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogatepass")).digest()


def _header(key_digest: bytes, body: bytes) -> bytes:
    return _FORMAT + hashlib.sha256(key_digest + body).digest()


def _read_private(path: Path) -> bytes:
    """Return a regular file's bytes if only we can have written them, else nothing."""
    if not stat.S_ISREG(path.lstat().st_mode):
        return b""
    with path.open("rb") as file:
        # Check the open file: the folder could have been swapped since we checked that.
        return file.read() if is_private(os.fstat(file.fileno())) else b""


def _write_atomically(path: Path, content: bytes) -> None:
    partial = _write_partial(path, content)
    try:
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _write_partial(path: Path, content: bytes) -> Path:
    # No fsync: an entry torn by a power cut fails its checksum.
    descriptor, name = tempfile.mkstemp(prefix=f"{path.name}.", suffix=".partial", dir=path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
    except BaseException:
        Path(name).unlink(missing_ok=True)
        raise
    return Path(name)
