"""Who can write to a file, and what cannot be done to one that is open."""

import os
import stat
import sys
from pathlib import Path

# ERROR_ACCESS_DENIED is what Windows says of a file that is mapped, or is the target of a rename.
_IN_USE = {5, 32, 1224}  # With ERROR_SHARING_VIOLATION and ERROR_USER_MAPPED_FILE.


def read_text(path: Path) -> str:
    """Return what a kernel file says, or nothing where it is absent or closed to us."""
    try:
        return path.read_text(encoding="utf-8", errors="replace").strip()
    except OSError:
        return ""


def is_private(status: os.stat_result) -> bool:
    """Whether only this user can write to it. Modes do not say on Windows, where all files pass."""
    if sys.platform == "win32":
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def is_in_use(error: OSError) -> bool:
    """Whether Windows refused to replace or delete a file as it does one that is open or mapped."""
    return getattr(error, "winerror", None) in _IN_USE


def remove_unless_in_use(path: Path) -> bool:
    """Delete a file, and return whether it is gone."""
    try:
        path.unlink(missing_ok=True)
    except OSError as error:
        if is_in_use(error):
            return False
        raise
    return True
