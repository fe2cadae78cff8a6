"""The life of a request in any protocol: admitted, read, checked, generated and sent."""

import asyncio
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from hashlib import sha256

from fastapi import Request
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from braze.errors import BrazeError
from braze.llm import LLM, Prompt
from braze.server import limits
from braze.server.bodies import BodyReader, parse_json
from braze.server.catalog import Catalog
from braze.server.driver import Driver
from braze.server.errors import ApiError
from braze.server.job import Job
from braze.server.protocols.base import GenerationRequest, Protocol
from braze.server.responder import Responder


class Service:
    """What the protocols share."""

    def __init__(self, llm: LLM, catalog: Catalog, driver: Driver, max_requests: int) -> None:
        self._llm, self._catalog, self._driver = llm, catalog, driver
        self._max_requests, self._admitted = max_requests, 0
        self._bodies = BodyReader()
        self._token_bytes = cache(llm.tokenizer.token_bytes)
        # Slow work must not fill the threads that small requests need. And parsed, a body can
        # take many times its size, so large ones take turns.
        self._large_body_thread = ThreadPoolExecutor(1, "braze-bodies")
        self._image_thread = ThreadPoolExecutor(1, "braze-images")
        self._render_thread = ThreadPoolExecutor(1, "braze-render")

    async def handle(self, kind: type[Protocol], request: Request, send: Send) -> None:
        self._driver.check()
        if self._admitted >= self._max_requests:
            message = f"the server already holds its limit of {self._max_requests} requests"
            raise ApiError(429, message, code="queue_full")
        self._admitted += 1
        try:
            protocol = kind(self._catalog.name)
            async with self._bodies.read(request) as data:
                job = await self._submit(protocol, data, request.state.key_index)
            try:
                await Responder(job, protocol, send, self._render_thread).respond(request.receive)
            finally:
                self._driver.release(job)
        finally:
            self._admitted -= 1

    async def _submit(self, protocol: Protocol, data: bytearray, key_index: int | None) -> Job:
        run = asyncio.get_running_loop().run_in_executor
        prepare = partial(self._prepare, protocol, data, key_index)
        pool = self._large_body_thread if len(data) > limits.SMALL_BODY_BYTES else None
        with self._driver.expecting():
            outcome = await run(pool, partial(prepare, embeds_images=False))
            while outcome is None:  # It waits as bytes, which the budget counts.
                outcome = await run(self._image_thread, partial(prepare, embeds_images=True))
            if isinstance(outcome, ApiError):
                raise ApiError.of(outcome)
            self._driver.submit(outcome)
        return outcome

    def _prepare(
        self, protocol: Protocol, data: bytearray, key_index: int | None, *, embeds_images: bool
    ) -> Job | ApiError | None:
        """All that can be wrong with a request shows here, before the engine sees it.

        None leaves it to a thread that `embeds_images`. A refusal is returned and not raised, so
        that what was parsed is freed before this thread parses more.
        """
        try:
            request = protocol.parse(parse_json(data))
            model = self._catalog.card(request.model)["id"]
            if request.has_images() and not embeds_images:
                return None
            return self._new_job(request, model, key_index)
        except (ApiError, BrazeError) as error:
            return ApiError.of(error)

    def _new_job(self, request: GenerationRequest, model: str, key_index: int | None) -> Job:
        llm, adapter = self._llm, self._catalog.adapter(model)
        prompts: Iterable[Prompt] = map(llm.prepare_prompt, request.prompts)
        if request.messages is not None:
            prompts = [llm.prepare_chat(request.messages, limits.MAX_IMAGE_PIXELS)]
        # The key comes first, so no `cache_salt` reaches into the cache of another key.
        salt = sha256(f"{key_index}:{request.cache_salt}".encode()).digest()
        requests = []
        for prompt in prompts:  # After one that is too long, no more are tokenised.
            if len(prompt.token_ids) + request.needed_tokens > llm.max_model_len:
                message = (
                    f"the prompt's {len(prompt.token_ids)} tokens and max_tokens of "
                    f"{request.needed_tokens} exceed the context of {llm.max_model_len}"
                )
                raise ApiError(400, message, code="context_length_exceeded", param="max_tokens")
            requests.append(llm.new_request(prompt, request.params, salt, adapter))
        return Job(requests, self._token_bytes, streams=request.stream)


class Endpoint:
    """A plain ASGI endpoint, since a request keeps its place until its last byte is sent."""

    def __init__(self, service: Service, kind: type[Protocol]) -> None:
        self._service, self._kind = service, kind

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect):
            await self._service.handle(self._kind, Request(scope, receive), send)
