"""Sends a job's answer, a piece at a time."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import Executor
from itertools import chain

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Send

from braze.server.errors import ApiError
from braze.server.job import Job
from braze.server.protocols.base import Protocol

_PIECE_BYTES = 64 << 10
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx would hold the chunks back.
]


class Responder:
    """Renders at most a piece ahead of the client, so a large or unread answer holds up nobody."""

    def __init__(self, job: Job, protocol: Protocol, send: Send, render_thread: Executor) -> None:
        self._job, self._protocol, self._send = job, protocol, send
        self._render_thread = render_thread

    async def respond(self, receive: Receive) -> None:
        """Raises `ClientDisconnect` if the client leaves, or an `ApiError` if nothing was sent."""
        self._disconnect = asyncio.create_task(self._await_disconnect(receive))
        try:
            await (self._stream() if self._job.streams else self._send_whole())
        finally:
            self._disconnect.cancel()

    async def _await_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._job.deliver(ClientDisconnect())

    async def _send_whole(self) -> None:
        events = [event async for news in self._job.events() for event in news]
        fragments = self._protocol.render(events)
        piece = await self._render(fragments)
        headers = [(b"content-type", b"application/json")]
        if is_all := len(piece) < _PIECE_BYTES:
            headers.append((b"content-length", b"%d" % len(piece)))
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._send_body(piece, is_last=is_all)
        if not is_all:
            await self._send_fragments(fragments, is_last=True)

    async def _stream(self) -> None:
        protocol, failure = self._protocol, None
        await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await self._send_fragments(protocol.stream_start(len(self._job.sequences)))
        try:
            async for news in self._job.events():
                await self._send_fragments(chain.from_iterable(map(protocol.stream_event, news)))
        except ApiError as error:
            failure = ApiError.of(error)
        await self._send_fragments(protocol.stream_end(failure), is_last=True)

    async def _send_fragments(self, fragments: Iterator[str], *, is_last: bool = False) -> None:
        while len(piece := await self._render(fragments)) >= _PIECE_BYTES:
            await self._send_body(piece, is_last=False)
        await self._send_body(piece, is_last=is_last)

    async def _send_body(self, piece: bytes, *, is_last: bool) -> None:
        if self._disconnect.done():
            raise ClientDisconnect
        await self._send({"type": "http.response.body", "body": piece, "more_body": not is_last})

    async def _render(self, fragments: Iterator[str]) -> bytes:
        if self._job.has_logprobs:
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(self._render_thread, _next_piece, fragments)
        await asyncio.sleep(0)  # Text alone costs less than a change of thread. Others go first.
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
