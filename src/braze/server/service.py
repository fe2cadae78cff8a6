"""The life of a request on any route: admitted, read, checked, answered and sent."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from fastapi import Request
from starlette.requests import ClientDisconnect
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from braze.server.bodies import BodyReader
from braze.server.driver import Driver
from braze.server.encoding import json_fragments
from braze.server.errors import ApiError
from braze.server.events import Usage
from braze.server.protocols.base import Query
from braze.server.responder import Responder, until_disconnect
from braze.server.workers import Workers

T = TypeVar("T")
Handler = Callable[[Request, Send], Awaitable[None]]


class Service:
    """The limits and threads that all routes share."""

    def __init__(self, max_requests: int) -> None:
        self._max_requests, self._admitted = max_requests, 0
        self.bodies, self.workers = BodyReader(), Workers()
        self.render_thread = ThreadPoolExecutor(1, "braze-render")

    def route(self, path: str, handler: Handler) -> Route:
        return Route(path, _Endpoint(self, handler), methods=["POST"])

    def query_route(self, query: Query[Any], driver: Driver) -> Route:
        return self.route(query.path, partial(self._answer, query, driver))

    @asynccontextmanager
    async def admit(self) -> AsyncIterator[None]:
        if self._admitted >= self._max_requests:
            message = f"the server already holds its limit of {self._max_requests} requests"
            raise ApiError(429, message, code="queue_full")
        self._admitted += 1
        try:
            yield
        finally:
            self._admitted -= 1

    async def _answer(self, query: Query[T], driver: Driver, request: Request, send: Send) -> None:
        # What was prepared grows with the body, so that keeps its room until the answer is sent.
        async with self.bodies.read(request) as data:
            prepare = partial(query.prepare, key_index=request.state.key_index)
            prepared = await self.workers.prepare(data, prepare)
            async with until_disconnect(request.receive):
                sequences = query.sequences(prepared)
                usage = await driver.complete(sequences) if sequences else Usage(0, 0, 0)
                answer = await asyncio.to_thread(query.answer, prepared, usage)
                await Responder(send, self.render_thread).send_json(json_fragments(answer))


class _Endpoint:
    """A plain ASGI endpoint, since a request keeps its place until its last byte is sent."""

    def __init__(self, service: Service, handler: Handler) -> None:
        self._service, self._handler = service, handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect):
            async with self._service.admit():
                await self._handler(Request(scope, receive), send)
