"""The routes that generate, in any wire format: from a body to a job, and its answer back."""

import asyncio
from functools import partial
from itertools import chain

from fastapi import Request
from starlette.types import Send

from braze.llm import LLM
from braze.server import limits
from braze.server.catalog import Catalog
from braze.server.driver import Driver
from braze.server.errors import ApiError
from braze.server.events import Usage
from braze.server.job import ReplyJob
from braze.server.preparation import Preparer
from braze.server.protocols.base import Protocol
from braze.server.request_log import current_request
from braze.server.responder import Responder, until_disconnect
from braze.server.service import Service


class Generation:
    def __init__(self, service: Service, llm: LLM, catalog: Catalog, driver: Driver) -> None:
        self._service, self._catalog, self._driver = service, catalog, driver
        self._preparer = Preparer(llm, catalog)

    async def handle(self, kind: type[Protocol], request: Request, send: Send) -> None:
        service, driver, protocol = self._service, self._driver, kind(self._catalog.name)
        driver.check()
        async with service.bodies.read(request) as data:
            with driver.expecting():
                prepare = partial(self._preparer.prepare, protocol, request.state.key_index)
                job = await service.workers.prepare(data, prepare)
                driver.submit(job)
        current_request().model = protocol.model
        responder = Responder(send, service.render_thread, lambda: job.is_slow_to_render)
        try:
            async with until_disconnect(request.receive):
                if job.streams:
                    await _stream(job, protocol, responder)
                else:
                    await responder.send_json(protocol.render(await job.all_events()))
        finally:
            driver.release(job)


async def _stream(job: ReplyJob, protocol: Protocol, responder: Responder) -> None:
    await responder.start_stream()
    await responder.send_fragments(
        protocol.stream_start(len(job.sequences), job.sequences[0].prompt_length)
    )
    failure, is_done = None, False
    while not (is_done or failure):
        ping_at = responder.last_sent + limits.PING_SECONDS
        try:
            async with asyncio.timeout_at(ping_at if protocol.ping else None):
                events = await job.next_events()
        except TimeoutError:
            await responder.send_fragments(iter([protocol.ping]))
        except ApiError as error:
            failure = ApiError.of(error)
            current_request().note_error(failure)
        else:
            await responder.send_fragments(chain.from_iterable(map(protocol.stream_event, events)))
            is_done = isinstance(events[-1], Usage)
    await responder.send_fragments(protocol.stream_end(failure), is_last=True)
