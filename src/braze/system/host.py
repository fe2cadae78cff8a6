"""Which host this is, and which drivers it has loaded."""

import platform
import socket
from collections.abc import Iterable
from pathlib import Path

from braze.system.files import read_text

_KERNEL_MODULES = Path("/sys/module")


def identity() -> str:
    """Equal for processes that can share memory. A container counts as a host of its own."""
    spaces = [Path("/proc/self/ns", kind) for kind in ("net", "pid")]
    marks = [str(space.readlink()) for space in spaces if space.exists()]
    boot = read_text(Path("/proc/sys/kernel/random/boot_id"))
    return " ".join((socket.gethostname(), boot, *marks))


def driver_versions(names: Iterable[str]) -> list[str]:
    """Those of Linux's modules, and then the system's release, for one that ships with it."""
    return [*(read_text(_KERNEL_MODULES / name / "version") for name in names), platform.release()]
