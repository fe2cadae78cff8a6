"""The connection between the driver and a rank. Only plans and tokens pass here, not activations.

Threads do all the reading and writing, so Ctrl-C cannot cut a message in two, and a stopped rank
cannot block the driver.
"""

import contextlib
import hmac
import queue
import secrets
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterable

import msgspec

from braze.llm.parallel.messages import Address, Message, decode, encode

_SECRET_BYTES = 32
_GREETING = struct.Struct(f"!{_SECRET_BYTES}sI")
_GREETING_SECONDS = 5
_LENGTH = struct.Struct("!Q")  # goes before each message
_HEARTBEAT = _LENGTH.pack(0)
_THREAD = "braze-link"
POLL_SECONDS = 0.05


class Listener:
    """Nothing is read from anyone who lacks the secret."""

    def __init__(self, host: str) -> None:
        family, _, _, _, place = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
        self._socket = socket.create_server(place, family=family)
        self._socket.settimeout(POLL_SECONDS)
        host, port = self._socket.getsockname()[:2]
        self.address = Address(host, port, secrets.token_bytes(_SECRET_BYTES))

    def accept(self) -> tuple[int, socket.socket] | None:
        """A rank and its connection, if one comes in a moment."""
        try:
            connection, _ = self._socket.accept()
        except TimeoutError:
            return None
        connection.settimeout(_GREETING_SECONDS)
        with contextlib.suppress(OSError, struct.error):
            secret, rank = _GREETING.unpack(connection.recv(_GREETING.size))
            if hmac.compare_digest(secret, self.address.secret):
                return rank, connection
        connection.close()
        return None

    def close(self) -> None:
        self._socket.close()


def connect(address: Address, rank: int, timeout: float) -> socket.socket:
    connection = socket.create_connection(address[:2], timeout)
    connection.sendall(_GREETING.pack(address.secret, rank))
    return connection


class Link:
    """Hands each message that arrives to `deliver`, and sends heartbeats when there is none."""

    def __init__(
        self, connection: socket.socket, deliver: Callable[[Message], None], timeout: float
    ) -> None:
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.ended = threading.Event()
        self._socket, self._timeout = connection, timeout
        self._outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._heard = time.monotonic()
        threading.Thread(target=self._write, name=_THREAD, daemon=True).start()
        threading.Thread(target=self._read, args=[deliver], name=_THREAD, daemon=True).start()

    def send(self, message: Message) -> None:
        self._outbox.put(_frame(message))

    def _silence(self) -> float:
        """Seconds since the other end was heard."""
        return time.monotonic() - self._heard

    def is_silent(self, timeout: float) -> bool:
        if self._silence() <= timeout:
            return False
        time.sleep(POLL_SECONDS)  # After Ctrl-Z, heartbeats are waiting to be read.
        return self._silence() > timeout

    def close(self) -> None:
        """Hang up, and wait until the other end has read all that was sent, or is silent."""
        self._outbox.put(b"")
        if threading.current_thread().name == _THREAD:  # Any thread may collect garbage.
            return
        while not self.ended.wait(POLL_SECONDS):
            if self.is_silent(self._timeout):
                self._disconnect()

    def _disconnect(self) -> None:
        """Closing alone would not do, if a forked child holds the socket too."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                try:
                    payload = self._outbox.get(timeout=min(self._timeout / 4, 1))
                except queue.Empty:
                    payload = _HEARTBEAT
                if not payload:
                    self._socket.shutdown(socket.SHUT_WR)
                    return
                self._socket.sendall(payload)

    def _read(self, deliver: Callable[[Message], None]) -> None:
        try:
            with self._socket.makefile("rb") as stream:
                while True:
                    (length,) = _LENGTH.unpack(stream.read(_LENGTH.size))
                    payload = stream.read(length)
                    self._heard = time.monotonic()
                    if length:
                        deliver(decode(payload))
        except (OSError, struct.error, msgspec.DecodeError):  # It ended, perhaps in mid-message.
            pass
        finally:
            self._disconnect()
            self._socket.close()
            self.ended.set()


def _frame(message: Message) -> bytes:
    payload = encode(message)
    return _LENGTH.pack(len(payload)) + payload


def send_all(messages: Iterable[tuple[Iterable[Link], Message]]) -> None:
    """Send each message on its links. Ctrl-C lets through all of them, or none."""
    outboxes, payloads = [], []
    for links, message in messages:
        payload = _frame(message)
        for link in links:
            outboxes.append(link._outbox)
            payloads.append(payload)
    list(map(queue.SimpleQueue.put, outboxes, payloads))  # No bytecode runs, so no signal handler.
