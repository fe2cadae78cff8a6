"""The socket, and uvicorn on it."""

import asyncio
import os
import signal
import socket
import sys
from types import FrameType

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.h11_impl import H11Protocol

from braze.errors import ArgumentError
from braze.server import limits
from braze.system.sockets import allow_quick_restart

# Longer than clients and load balancers keep a connection, so that it is they who close it.
_KEEP_ALIVE_SECONDS = 75


def bind(host: str, port: int) -> socket.socket:
    """Claim the address, so that a busy port shows before a model takes its time to load."""
    listener = None
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        listener = socket.socket(family, kind, protocol)
        allow_quick_restart(listener)
        listener.bind(address)
        listener.listen()  # Until it listens, Linux lets a second server bind the same port.
    except (OSError, UnicodeError) as error:
        if listener is not None:
            listener.close()
        raise ArgumentError(f"cannot listen on {host} port {port}: {error}") from None
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class _Connection(H11Protocol):
    """Drops a client that has stopped reading, which the app then sees as a disconnect.

    The app cannot do this itself: uvicorn closes a connection only once its buffer is sent.
    """

    _send_timeout: asyncio.TimerHandle

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # So that the clock runs for any unsent byte.

    def pause_writing(self) -> None:
        super().pause_writing()
        self._send_timeout = self.loop.call_later(limits.MAX_SEND_SECONDS, self.transport.abort)

    def resume_writing(self) -> None:
        self._send_timeout.cancel()
        super().resume_writing()


class _Server(uvicorn.Server):
    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        super().handle_exit(sig, frame)
        if self.force_exit:  # uvicorn would still wait for open connections and our threads.
            os._exit(128 + sig)


def server_for(app: FastAPI) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        log_level="warning",
        http=_Connection,
        ws="none",
        lifespan="on",
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    return _Server(config)


def run(app: FastAPI, listener: socket.socket) -> None:
    """Serve until SIGTERM or Ctrl-C, and then until the running requests have finished."""
    server = server_for(app)

    # uvicorn has its own handler while it runs, and raises the signal again afterwards.
    def stop(*_: object) -> None:
        server.should_exit = True

    previous = signal.signal(signal.SIGTERM, stop)
    try:
        print(f"Serving on {url_of(listener)}", file=sys.stderr, flush=True)
        server.run([listener])
    finally:
        signal.signal(signal.SIGTERM, previous)
