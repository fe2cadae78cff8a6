"""The cache of compiled kernels, tuning results, fusion plans and packed weights."""

import os
from pathlib import Path

import llvmlite

from braze import __version__, system
from braze.backends.cpu.target import current_target
from braze.runtime import archive
from braze.runtime.cache import Entry, kernel_cache
from braze.runtime.weight_cache import weight_cache

__all__ = ["Entry", "clear", "entries", "export_to", "import_from"]


def entries() -> list[Entry]:
    """List what the cache holds on disk, by kind and name."""
    return kernel_cache().entries() + weight_cache().entries()


def clear() -> int:
    """Delete every entry, and return how many there were. Other files in the folder stay."""
    return kernel_cache().clear() + weight_cache().clear()


def export_to(path: str | os.PathLike[str]) -> int:
    """Write all but the weights to one file, and return how many entries it holds."""
    return archive.write(kernel_cache(), Path(path), _origin())


def import_from(path: str | os.PathLike[str]) -> int:
    """Add an exported cache's entries, and return how many there are.

    The file holds machine code that Braze will run: import only what you would trust as a program.
    One that is damaged, or made for another version or target, is refused and changes nothing.
    """
    return archive.read(kernel_cache(), Path(path), _origin())


def _origin() -> dict[str, str]:
    target = current_target()
    return {
        "braze": __version__,
        "llvmlite": llvmlite.__version__,
        "system": f"{system.NAME}-{target.machine}",
        "CPU target": target.name,
    }
