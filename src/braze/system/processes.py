"""Starting, limiting and forking processes, and telling how one ended."""

import os
import signal
import sys
from collections.abc import Callable
from typing import Any

OWN_GROUP: dict[str, Any] = {"process_group": 0}
"""The options of `subprocess.Popen` that keep the terminal's Ctrl-C from a child."""
if sys.platform == "win32":
    import subprocess

    OWN_GROUP = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}

THREAD_STACK_BYTES = 2_000_000 if sys.platform == "win32" else 8 << 20
"""The least stack that a thread of Python's usually has."""

_CRASHES = {signal.SIGSEGV, signal.SIGABRT, signal.SIGILL, signal.SIGFPE}
# Windows gives the unhandled exception as the exit code. These are the signals that they match.
_EXCEPTIONS = {
    0xC0000005: signal.SIGSEGV,  # An access violation.
    0xC000001D: signal.SIGILL,
    0xC0000094: signal.SIGFPE,
    0xC00000FD: signal.SIGSEGV,  # A stack overflow.
    0xC0000409: signal.SIGABRT,
}


def at_fork(**handlers: Callable[[], object]) -> None:
    """`os.register_at_fork`, where there is a fork."""
    if sys.platform != "win32":
        os.register_at_fork(**handlers)


def same_packages() -> dict[str, str]:
    """The variables with which a child that runs `python -P` imports what this process does."""
    return {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}


def crash_name(returncode: int) -> str | None:
    """The signal's name, if a child ended by a fault of its own."""
    number = _EXCEPTIONS.get(returncode, -returncode)
    return signal.Signals(number).name if number in _CRASHES else None


def exit_reason(returncode: int) -> str:
    number = _EXCEPTIONS.get(returncode, -returncode)
    return (number > 0 and signal.strsignal(number)) or f"exit code {returncode}"


def has_left(parent: int) -> bool:
    """Whether this process has been given another parent. On Windows it never is."""
    return sys.platform != "win32" and os.getppid() != parent


def limit_self(cpu_seconds: int, address_bytes: int) -> None:
    """Have the system end this process at these limits, where it can, with no core dump."""
    if sys.platform == "win32":
        return
    import resource

    limits = {resource.RLIMIT_CPU: cpu_seconds, resource.RLIMIT_CORE: 0}
    if sys.platform == "linux":
        limits[resource.RLIMIT_AS] = address_bytes
    for kind, most in limits.items():
        hard = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (most if hard < 0 else min(most, hard),) * 2)
