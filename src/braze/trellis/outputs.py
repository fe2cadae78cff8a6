"""Output files: refused before the long run, and replaced only by a whole new one."""

import os
import secrets
import shutil
from collections.abc import Callable
from pathlib import Path

from braze.errors import ArgumentError


def check_writable(path: Path, source: Path) -> None:
    try:
        if path.exists():
            if not path.is_file():
                raise ArgumentError(f"the output {path} is not a file")
            if path.samefile(source):
                raise ArgumentError(f"the output {path} would replace the image")
            path.open("ab").close()
        _new_file_beside(path.resolve()).unlink()
    except OSError as error:
        raise _unwritable(path, error) from None


def write_whole(path: Path, write: Callable[[Path], object]) -> None:
    """Have `write` fill a new file, which then takes the place of `path` or of what it links to."""
    try:
        target = path.resolve()
        draft = _new_file_beside(target)
        try:
            if target.exists():
                shutil.copymode(target, draft)
            write(draft)
            with draft.open("ab") as file:
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise _unwritable(path, error) from None


def _new_file_beside(path: Path) -> Path:
    draft = path.with_name(f".braze-{secrets.token_hex(8)}{path.suffix}")
    draft.touch(exist_ok=False)  # Not `mkstemp`, whose files only their owner can read.
    return draft


def _unwritable(path: Path, error: OSError) -> ArgumentError:
    return ArgumentError(f"the output {path} cannot be written: {error.strerror or error}")
