"""The socket, uvicorn on it, and how they stop."""

import asyncio
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import NoReturn, Self

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from braze.errors import ArgumentError, StateError
from braze.server import limits, logs
from braze.server.app import App
from braze.system.sockets import allow_quick_restart

# Longer than clients and load balancers keep a connection, so that it is they who close it.
_KEEP_ALIVE_SECONDS = 75
_POLL_SECONDS = 0.1
# Past the deadline to stop: the time to send errors, and then for the engine to end its step.
_ABORT_SECONDS, _LAST_STEP_SECONDS = 1, 3
# SIGBREAK is Windows's Ctrl-Break, which is also how one program there asks another to stop.
_STOP_SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGBREAK")]

_log = logging.getLogger(__name__)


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


class Listener:
    """Runs the app on a thread, so that it answers while the main one loads the model."""

    def __init__(self, app: App, listening: socket.socket) -> None:
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            http=_Connection,
            ws="none",
            lifespan="on",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        self._app, self._socket, self._server = app, listening, uvicorn.Server(config)
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._serve()), name="braze-http", daemon=True
        )

    def __enter__(self) -> Self:
        self._thread.start()
        while not self._server.started:
            self._wait(0.005)
        return self

    def __exit__(self, *_: object) -> None:
        self.stop(0)

    def serve_until_signal(self, timeout: float) -> int:
        """On the main thread. Drains at a signal, and returns it. A second ends the process."""
        received: list[int] = []

        def handle(number: int, _: FrameType | None) -> None:
            received.append(number)
            if len(received) > 1:
                _exit_now(128 + number, f"{signal.Signals(number).name} again: stopping at once")

        previous = {number: signal.signal(number, handle) for number in _STOP_SIGNALS}
        try:
            logs.flush()
            # Scripts wait for this line, so it is printed at every log level.
            print(f"Serving on {url_of(self._socket)}", file=sys.stderr, flush=True)
            while not received:
                self._wait(_POLL_SECONDS)
            _log.info(
                "%s: stopping. Open requests (%d) get up to %g s; a second signal stops at once",
                *(signal.Signals(received[0]).name, self._app.open_requests, timeout),
            )
            if not self.stop(timeout):
                _exit_now(1, "Work that was cut off is still running: stopping at once")
            _log.info("Stopped")
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
        return received[0]

    def stop(self, timeout: float) -> bool:
        """Close the port, and give open requests `timeout` seconds. Says whether all has ended."""
        self._server.should_exit = True
        if self._join(timeout):
            return True
        if count := self._app.open_requests:
            _log.warning("The time to stop is up, so open requests (%d) are cut off", count)
        self._call(self._app.abort_requests)
        if self._join(_ABORT_SECONDS):
            return True
        self._call(self._drop_connections)  # Those that still send a body, or do not read.
        return self._join(_LAST_STEP_SECONDS)

    async def _serve(self) -> None:
        self._loop = asyncio.get_running_loop()
        await self._server.serve([self._socket])

    def _call(self, callback: Callable[[], None]) -> None:
        with suppress(RuntimeError):  # The loop has just closed.
            self._loop.call_soon_threadsafe(callback)

    def _drop_connections(self) -> None:
        for connection in list(self._server.server_state.connections):
            connection.transport.abort()

    def _wait(self, seconds: float) -> None:
        if self._join(seconds):
            raise StateError("the HTTP server has stopped; the log above has the cause")

    def _join(self, seconds: float) -> bool:
        """In short waits, since on Windows a signal's handler runs only once a wait has ended."""
        deadline = time.monotonic() + seconds
        while self._thread.is_alive() and (left := deadline - time.monotonic()) > 0:
            self._thread.join(min(left, _POLL_SECONDS))
        return not self._thread.is_alive()


def _exit_now(status: int, reason: str) -> NoReturn:
    """An ordinary exit would wait for the engine's step and for the worker threads."""
    _log.warning(reason)
    logs.flush()
    os._exit(status)
