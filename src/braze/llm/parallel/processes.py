"""Ranks that the driver starts on its own host."""

import contextlib
import os
import socket
import subprocess
import sys

from torch.distributed import TCPStore  # type: ignore[attr-defined]

from braze import settings
from braze.errors import ArgumentError, OutOfMemoryError
from braze.llm.layers.loader import float_format
from braze.llm.parallel.messages import Address, Launch, Setup, encode
from braze.runtime.processor import free_memory
from braze.system.processes import OWN_GROUP, exit_reason, same_packages
from braze.system.sockets import HAS_LIBUV_STORE, LOOPBACK, loopback_interface

_PROCESS_BYTES = 150e6  # Importing PyTorch takes at least this much that is not shared.


def check_room(count: int) -> None:
    """The ranks check that their weights fit, but only once they have all started."""
    needed, free = count * _PROCESS_BYTES, free_memory()
    if needed > free:
        raise OutOfMemoryError(
            f"{count} ranks need {needed / 1e6:,.1f} MB before any weights, "
            f"but this host has {free / 1e6:,.1f} MB free"
        )


class Processes:
    """Each runs `__main__.py`, so the user's script is not run again."""

    def __init__(self) -> None:
        self._processes: list[subprocess.Popen[bytes]] = []
        self._store: TCPStore | None = None

    def start(self, setup: Setup, address: Address) -> None:
        current = settings.current()
        format, values = float_format(current.quantization), current.model_dump(mode="json")
        if "__main__" in (format.module, setup.family.partition(":")[0]):
            raise ArgumentError(
                "ranks cannot import a family or a weight format that the script itself defines; "
                "put it in a module"
            )
        # Left to itself, the store would listen on every interface.
        listener = socket.create_server((LOOPBACK, 0))
        port = listener.getsockname()[1]
        self._store = TCPStore(
            LOOPBACK,
            port,
            None,
            True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
            use_libuv=HAS_LIBUV_STORE,
        )
        interfaces = dict.fromkeys(
            ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), loopback_interface()
        )
        environment = os.environ | same_packages() | interfaces
        for rank in range(setup.layout.ranks):
            # In a group of its own, a rank gets no Ctrl-C from the terminal. And if it is stopped
            # when its parent dies, the system hangs it up.
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", __package__],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                env=environment,
                **OWN_GROUP,
            )
            self._processes.append(process)
            if process.stdin is not None:
                # The rank may have ended already. Windows calls a broken pipe EINVAL.
                with contextlib.suppress(OSError), process.stdin:
                    launch = Launch(setup, format.module, values, rank, address, port, os.getpid())
                    process.stdin.write(encode(launch))

    def exit_reason(self, rank: int, wait: float = 0.0) -> str | None:
        """How the rank ended, if it has."""
        process = self._processes[rank]
        try:
            code = process.wait(wait)
        except subprocess.TimeoutExpired:
            return None
        return f"process {process.pid}: {exit_reason(code)}"

    def end(self) -> None:
        """A rank holds nothing that it would have to save."""
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.wait()
        self._store = None
