"""Listening, and the loopback interface."""

import socket
import sys

import psutil

LOOPBACK = "127.0.0.1"

HAS_LIBUV_STORE = sys.platform != "win32"
"""Whether PyTorch's `TCPStore` has its default backend."""


def allow_quick_restart(listener: socket.socket) -> None:
    """Let it bind a port whose old connections linger, but not one that another server has."""
    if sys.platform != "win32":  # There the first is the default, and this would allow the second.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)


def loopback_interface() -> str:
    """The name by which gloo and NCCL know it."""
    if sys.platform != "win32":
        return "lo0" if sys.platform == "darwin" else "lo"
    return next(  # Windows names it in the user's language.
        str(name)
        for name, addresses in psutil.net_if_addrs().items()
        if any(each.address == LOOPBACK for each in addresses)
    )
