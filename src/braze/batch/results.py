"""The output file, which is also the only record of what has been done.

An entry's id holds digests of the model and of the request. So a later run can tell which lines
are answered, which have changed since, and whether the file is of this job at all.
"""

import codecs
import hashlib
import os
import re
import shutil
import tempfile
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import filelock
import msgspec

from braze.batch.requests import CustomId, Line
from braze.errors import ArgumentError, StateError
from braze.server.encoding import Encoded, Json, json_fragments

_ID = re.compile(r"braze-([0-9a-f]{8})-([0-9a-f]{32})")
_START = b'{"id":"braze-'  # of every entry
_SYNC_SECONDS = 5


class Result(NamedTuple):
    digest: str
    custom_id: CustomId | None
    status: int | None  # None for a line that is no request
    body: str  # JSON, on one line
    error: Json | None = None
    tokens: int = 0  # that were generated, or else read

    @classmethod
    def of_bad(cls, line: Line) -> "Result":
        assert line.problem is not None
        code, reason = line.problem
        error = {"code": code, "message": f"line {line.number}: {reason}", "line": line.number}
        return cls(line.digest, line.custom_id, None, "null", error)


def one_line(fragments: Iterable[str]) -> str:
    """Raises unless they are JSON that a later run can read. A model's own may span lines."""
    return msgspec.json.format("".join(fragments), indent=-1)


class Entry(NamedTuple):
    """What is kept of a result that an earlier run wrote."""

    number: int
    is_of_this_model: bool
    digest: str
    custom_id: CustomId | None
    is_error: bool


class _Head(msgspec.Struct):
    id: str
    custom_id: CustomId | None
    error: Any


class ResultFile:
    """Results are only ever appended. What `repair` takes out is a torn line, and errors."""

    def __init__(self, path: Path, model: str) -> None:
        self.path = path
        self._model = hashlib.sha256(os.fsencode(model)).hexdigest()[:8]
        self._torn_bytes, self._lacks_newline = 0, False
        self._size = 0  # as this run left it
        self._synced = time.monotonic()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system frees the lock of a process that is killed."""
        if str(self.path) == "-":
            raise ArgumentError("the output must be a file, since it records what has been done")
        if not self.path.parent.is_dir():
            raise ArgumentError(f"there is no folder {self.path.parent} for the output")
        if self.path.exists() and not self.path.is_file():
            raise ArgumentError(f"the output must be a plain file, and {self.path} is not one")
        real = self.path.resolve()
        lock = filelock.FileLock(real.with_name(f".{real.name}.braze-lock"), timeout=0)
        with self._naming_failures():
            try:
                lock.acquire()
            except filelock.Timeout:
                raise StateError(f"another run is writing to {self.path}") from None
        try:
            yield
        finally:
            with suppress(OSError):  # Windows refuses, and the release deletes it there.
                Path(lock.lock_file).unlink()
            lock.release()

    def read(self) -> Iterator[Entry]:
        """Raises if the file holds anything that `append` did not write."""
        if not self.path.exists():
            return
        with self._naming_failures(), self.path.open("rb") as file:
            for number, raw in enumerate(file, 1):
                text, is_ended = raw.removeprefix(codecs.BOM_UTF8).strip(), raw.endswith(b"\n")
                if entry := self._entry(number, text):
                    self._lacks_newline = not is_ended
                    yield entry
                # After a power cut, the end of a file may read as zeros.
                elif not is_ended and _START.startswith(text.rstrip(b"\0")[: len(_START)]):
                    if number == 1 and text.startswith(b"\0"):
                        raise self._foreign(number)
                    self._torn_bytes = len(raw)
                elif text:
                    raise self._foreign(number)

    def repair(self, outdated: Collection[int]) -> None:
        """After `read`: end the file with a whole line, and leave out the `outdated` lines."""
        with self._naming_failures():
            with self.path.open("ab") as file:
                if self._torn_bytes:
                    file.truncate(file.tell() - self._torn_bytes)
                elif self._lacks_newline:
                    file.write(b"\n")
            if outdated:
                self._rewrite(outdated)
            self._size = self.path.stat().st_size

    def append(self, results: Iterable[Result]) -> None:
        """When this returns, a kill loses none of them."""
        with self._appending() as file:
            for result in results:  # A line is one write, so that Ctrl-C tears none.
                self._size += file.write(self._line(result))
            if time.monotonic() > self._synced + _SYNC_SECONDS:
                self._sync(file)

    def sync(self) -> None:
        with self._appending() as file:
            self._sync(file)

    @contextmanager
    def _appending(self) -> Iterator[BinaryIO]:
        """An editor that saves its older copy, say, would lose results that count as done."""
        with self._naming_failures(), self.path.open("ab") as file:
            if file.tell() != self._size:
                raise StateError(
                    f"{self.path} was moved or changed during the run; the same command goes on "
                    "from what it holds now"
                )
            yield file

    def _sync(self, file: BinaryIO) -> None:
        file.flush()
        os.fsync(file.fileno())
        self._synced = time.monotonic()

    def _line(self, result: Result) -> bytes:
        response = {"status_code": result.status, "request_id": result.digest}
        fields = {
            "id": f"braze-{self._model}-{result.digest}",
            "custom_id": result.custom_id,
            "response": response | {"body": Encoded([result.body])} if result.status else None,
            "error": result.error,
        }
        return "".join([*json_fragments(fields), "\n"]).encode()

    def _entry(self, number: int, text: bytes) -> Entry | None:
        try:
            head = msgspec.json.decode(text, type=_Head)
        except (ValueError, RecursionError, msgspec.DecodeError):
            return None
        if not (found := _ID.fullmatch(head.id)):
            return None
        is_error = head.error is not None
        return Entry(number, found[1] == self._model, found[2], head.custom_id, is_error)

    def _rewrite(self, outdated: Collection[int]) -> None:
        """Into a copy, which takes the file's place only once it is whole."""
        real = self.path.resolve()
        with tempfile.TemporaryDirectory(prefix=f".{real.name}.", dir=real.parent) as folder:
            copy = Path(folder, real.name)
            with real.open("rb") as old, copy.open("wb") as new:
                new.writelines(raw for number, raw in enumerate(old, 1) if number not in outdated)
                self._sync(new)
            shutil.copymode(real, copy)
            copy.replace(real)

    def _foreign(self, number: int) -> ArgumentError:
        return ArgumentError(
            f"line {number} of {self.path} is not a result of braze batch, so the file is left as "
            "it is; give another output, or delete that line"
        )

    @contextmanager
    def _naming_failures(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StateError(
                f"{self.path} cannot be written: {error.strerror or error}. Results that are there "
                "are kept, and the same command goes on from them"
            ) from None
