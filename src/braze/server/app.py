"""The routes, and what a request passes on its way to one."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from braze.llm import LLM, LoRARequest
from braze.server.access import PROBE_PATHS, Access
from braze.server.catalog import Catalog
from braze.server.driver import Driver
from braze.server.errors import ApiError
from braze.server.generation import Generation
from braze.server.metrics import Metrics
from braze.server.page import page_routes
from braze.server.protocols.routes import PROTOCOLS, QUERIES
from braze.server.request_log import RequestLog, current_request
from braze.server.service import Service


class App:
    """The ASGI app. Until it is given a model it has only the chat page, and the rest is a 503."""

    def __init__(self, access: Access) -> None:
        self._access = access
        self._driver: Driver | None = None
        self._metrics: Metrics | None = None
        self._api = api = FastAPI(lifespan=self._lifespan, openapi_url=None)
        for kind in (ApiError, HTTPException, Exception):
            api.add_exception_handler(kind, self._handle_error)
        api.add_middleware(self._guarded)
        if access.origins:  # Outside the guard: a preflight has no key; a page may read a refusal.
            api.add_middleware(
                CORSMiddleware,
                allow_origins=sorted(access.origins),
                allow_methods=["GET", "POST"],
                allow_headers=["*"],
                expose_headers=["Retry-After", "X-Request-Id"],
            )
        page = list(page_routes())
        api.router.routes += page
        self._page_paths = {route.path for route in page}
        self._logged = RequestLog(api, quiet_paths={*self._page_paths, *PROBE_PATHS})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._logged(scope, receive, send)

    @property
    def open_requests(self) -> int:
        return self._logged.open_requests

    def serve_model(
        self, llm: LLM, name: str, *, max_requests: int, adapters: Iterable[LoRARequest] = ()
    ) -> None:
        """Once the app runs, and from another thread. It has `llm` to itself until it stops."""
        catalog = Catalog(llm, name, adapters)
        llm.prepare_grammars()
        metrics = Metrics(llm.engine)
        driver = Driver(llm.engine, metrics)
        service = Service(max_requests)
        generation = Generation(service, llm, catalog, driver)
        routes = [service.route(each.path, partial(generation.handle, each)) for each in PROTOCOLS]
        routes += (service.query_route(each(llm, catalog), driver) for each in QUERIES)

        async def start() -> None:
            driver.start()
            self._api.router.routes += routes
            _add_status_routes(self._api, catalog, driver, metrics)
            self._driver, self._metrics = driver, metrics

        asyncio.run_coroutine_threadsafe(start(), self._loop).result()

    def abort_requests(self) -> None:
        """On the event loop: every request that is not answered yet gets a 503."""
        if self._driver is not None:
            message = "the server stopped before this request was done"
            self._driver.abort(ApiError(503, message, code="shutting_down"))

    @asynccontextmanager
    async def _lifespan(self, _: FastAPI) -> AsyncIterator[None]:
        self._loop = asyncio.get_running_loop()
        yield
        if self._driver is not None:
            self._driver.stop()

    def _guarded(self, app: ASGIApp) -> ASGIApp:
        """Middleware that admits a request before its body is read."""

        async def guard(scope: Scope, receive: Receive, send: Send) -> None:
            handler = app
            if scope["type"] != "lifespan":
                try:
                    self._admit(scope)
                except ApiError as refusal:
                    handler = self._refuse(refusal, scope["path"])
            await handler(scope, receive, send)

        return guard

    def _admit(self, scope: Scope) -> None:
        """Leaves the key's index in `request.state`."""
        path, headers = scope["path"], Headers(scope=scope)
        if path in self._page_paths:
            # Its scripts load from any origin, so that they can show why the API refuses that one.
            self._access.check_hosts(headers, ["Host"])
            return
        scope.setdefault("state", {})["key_index"] = self._access.admit(path, headers)
        if self._driver is None:
            raise ApiError(503, "the model is still loading", code="model_loading")

    async def _handle_error(self, request: Request, error: Exception) -> Response:
        return self._refuse(_as_api_error(request, error), request.url.path)

    def _refuse(self, refusal: ApiError, path: str) -> Response:
        current_request().note_error(refusal)
        if self._metrics is not None:
            self._metrics.errors.labels(refusal.status).inc()
        return refusal.response(path)


def _add_status_routes(api: FastAPI, catalog: Catalog, driver: Driver, metrics: Metrics) -> None:
    @api.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": list(catalog.cards.values())}

    @api.get("/v1/models/{model:path}")
    async def describe_model(model: str) -> dict[str, Any]:
        return catalog.card(model)

    @api.api_route("/health", methods=["GET", "HEAD"])  # `wget --spider` sends HEAD.
    async def health() -> dict[str, str]:
        driver.check()
        return {"status": "ok"}

    @api.get("/metrics")
    async def report() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)


def _as_api_error(request: Request, error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
    return ApiError(500, "the server failed on this request; its log has the cause")
