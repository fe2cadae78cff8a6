"""The life of a completion request: admitted, read, checked, generated and sent."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from fastapi import Request
from fastapi.responses import Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from braze.errors import BrazeError
from braze.llm import LLM
from braze.server import limits
from braze.server.bodies import Body, ChatBody, CompletionBody
from braze.server.driver import Driver
from braze.server.errors import ApiError
from braze.server.job import Job
from braze.server.replies import Json, Reply

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx would hold the chunks back.
]


class Service:
    """What the two routes share."""

    def __init__(self, llm: LLM, name: str, driver: Driver, max_requests: int) -> None:
        self.llm, self.name, self.driver = llm, name, driver
        self._max_requests, self._admitted = max_requests, 0
        # Images take seconds, so they must not fill the threads that text needs.
        self._image_thread = ThreadPoolExecutor(1, "braze-images")

    def check_model(self, model: str | None) -> None:
        if model not in (None, self.name):
            message = f"there is no model {model!r:.80} here; this server runs {self.name!r}"
            raise ApiError(404, message, code="model_not_found", param="model")

    async def handle(self, kind: type[Body], request: Request, send: Send) -> None:
        self.driver.check()
        if self._admitted >= self._max_requests:
            message = f"the server already holds its limit of {self._max_requests} requests"
            raise ApiError(429, message, code="queue_full")
        self._admitted += 1
        try:
            data = await _read_body(request)
            with self.driver.expecting():
                body = await asyncio.to_thread(kind.parse, data)
                pool = self._image_thread if body.has_images() else None
                job = await asyncio.get_running_loop().run_in_executor(pool, self._prepare, body)
                self.driver.submit(job)
            await self._answer(body, job, request, send)
        finally:
            self._admitted -= 1

    def _prepare(self, body: Body) -> Job:
        """All that can be wrong with a request shows here, before the engine sees it."""
        llm = self.llm
        self.check_model(body.model)
        try:
            params = body.sampling_params()
            if isinstance(body, ChatBody):
                prompts = [llm.prepare_chat(body.conversation(), limits.MAX_IMAGE_PIXELS)]
            else:
                assert isinstance(body, CompletionBody)
                prompts = [llm.prepare_prompt(prompt) for prompt in body.prompts()]
            requests = [llm.new_request(prompt, params) for prompt in prompts]
        except BrazeError as error:
            code = "context_length_exceeded" if "max_model_len" in str(error) else None
            raise ApiError(400, str(error), code=code) from None
        longest, wanted = max(len(prompt.token_ids) for prompt in prompts), body.token_limit()
        if wanted is not None and longest + wanted > llm.max_model_len:
            message = (
                f"the prompt's {longest} tokens and max_tokens of {wanted} exceed the context "
                f"of {llm.max_model_len}"
            )
            raise ApiError(400, message, code="context_length_exceeded", param="max_tokens")
        return Job(requests, streams=body.stream)

    async def _answer(self, body: Body, job: Job, request: Request, send: Send) -> None:
        reply = Reply(body, self.name, self.llm.tokenizer)
        watcher = asyncio.create_task(_cancel_on_disconnect(request.receive, job))
        try:
            if body.stream:
                await _stream(job, reply, send, with_usage=body.stream_options.include_usage)
                return
            deltas = sorted([delta async for news in job.deltas() for delta in news])
            # With logprobs, this can be megabytes.
            content = await asyncio.to_thread(lambda: _encode(reply.of(deltas, job)))
            await Response(content, media_type="application/json")(
                request.scope, request.receive, send
            )
        finally:
            watcher.cancel()
            self.driver.release(job)


class Endpoint:
    """A plain ASGI endpoint, since a request keeps its place until its last byte is sent."""

    def __init__(self, service: Service, kind: type[Body]) -> None:
        self._service, self._kind = service, kind

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect):
            await self._service.handle(self._kind, Request(scope, receive), send)


async def _read_body(request: Request) -> bytes:
    # Any web page may post plain text to loopback, but JSON needs a preflight, which fails.
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if "origin" in request.headers and kind != "application/json":
        raise ApiError(415, "a request from a browser must have the type application/json")
    too_large = ApiError(413, f"the body may be at most {limits.MAX_BODY_BYTES:,} bytes")
    if int(request.headers.get("content-length", 0)) > limits.MAX_BODY_BYTES:
        raise too_large
    data = bytearray()
    try:
        async with asyncio.timeout(limits.MAX_BODY_SECONDS):
            async for piece in request.stream():
                data += piece
                if len(data) > limits.MAX_BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise ApiError(408, f"the body must arrive within {limits.MAX_BODY_SECONDS} s") from None
    return bytes(data)


async def _cancel_on_disconnect(receive: Receive, job: Job) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    job.deliver(ClientDisconnect())


async def _stream(job: Job, reply: Reply, send: Send, *, with_usage: bool) -> None:
    async def emit(chunks: list[Json]) -> None:
        events = b"".join([b"data: %b\n\n" % _encode(chunk) for chunk in chunks])
        await send({"type": "http.response.body", "body": events, "more_body": True})

    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    await emit(reply.openings(job))
    try:
        async for news in job.deltas():
            await emit([reply.of([delta]) for delta in news])
        if with_usage:
            await emit([reply.of([], job)])
    except ApiError as error:  # The status is already sent. OpenAI's clients raise on this event.
        await emit([error.body()])
    await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})


def _encode(value: Json) -> bytes:
    """ASCII only, since some clients also split lines at U+2028 and the like."""
    return json.dumps(value, separators=(",", ":")).encode()
