"""Sends an answer, a piece at a time."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Executor
from contextlib import asynccontextmanager

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Send

_PIECE_BYTES = 64 << 10
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx would hold the chunks back.
]


@asynccontextmanager
async def until_disconnect(receive: Receive) -> AsyncIterator[None]:
    """If the client leaves, the block is cancelled and `ClientDisconnect` is raised."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        deadline.reschedule(0)

    try:
        async with asyncio.timeout(None) as deadline:
            watcher = asyncio.create_task(watch())
            try:
                yield
            finally:
                watcher.cancel()
    except TimeoutError:
        raise ClientDisconnect from None


class Responder:
    """Renders at most a piece ahead of the client, so a large or unread answer holds up nobody.

    Until the answer `is_slow`, it renders on the event loop: a little text costs less than a
    change of thread.
    """

    def __init__(
        self, send: Send, render_thread: Executor, is_slow: Callable[[], bool] = lambda: True
    ) -> None:
        self._send, self._render_thread, self._is_slow = send, render_thread, is_slow
        self.last_sent = 0.0  # by the event loop's clock

    async def send_json(self, fragments: Iterator[str]) -> None:
        piece = await self._render(fragments)
        headers = [(b"content-type", b"application/json")]
        if is_all := len(piece) < _PIECE_BYTES:
            headers.append((b"content-length", b"%d" % len(piece)))
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._send_body(piece, is_last=is_all)
        if not is_all:
            await self.send_fragments(fragments, is_last=True)

    async def start_stream(self) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})

    async def send_fragments(self, fragments: Iterator[str], *, is_last: bool = False) -> None:
        while len(piece := await self._render(fragments)) >= _PIECE_BYTES:
            await self._send_body(piece, is_last=False)
        await self._send_body(piece, is_last=is_last)

    async def _send_body(self, piece: bytes, *, is_last: bool) -> None:
        await self._send({"type": "http.response.body", "body": piece, "more_body": not is_last})
        if piece:
            self.last_sent = asyncio.get_running_loop().time()

    async def _render(self, fragments: Iterator[str]) -> bytes:
        if self._is_slow():
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(self._render_thread, _next_piece, fragments)
        await asyncio.sleep(0)  # Others go first.
        return _next_piece(fragments)


def _next_piece(fragments: Iterator[str]) -> bytes:
    """Shorter than `_PIECE_BYTES` only if the fragments have run out."""
    taken, size = [], 0
    for fragment in fragments:
        taken.append(fragment)
        size += len(fragment)
        if size >= _PIECE_BYTES:
            break
    return "".join(taken).encode()
