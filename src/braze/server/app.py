"""The routes."""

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
from braze.server.access import Access
from braze.server.catalog import Catalog
from braze.server.driver import Driver
from braze.server.errors import ApiError
from braze.server.generation import Generation
from braze.server.metrics import Metrics
from braze.server.protocols.base import Protocol
from braze.server.protocols.chat import ChatProtocol
from braze.server.protocols.completions import CompletionsProtocol
from braze.server.protocols.embeddings import Embeddings
from braze.server.protocols.messages import MessagesProtocol
from braze.server.protocols.rerank import CohereRerank, JinaRerank, Rerank
from braze.server.protocols.responses import ResponsesProtocol
from braze.server.protocols.tokenize import CountTokens, Detokenize, Tokenize
from braze.server.service import Query, Service

PROTOCOLS: list[type[Protocol]] = [
    ChatProtocol,
    CompletionsProtocol,
    ResponsesProtocol,
    MessagesProtocol,
]
QUERIES: list[type[Query[Any]]] = [
    Tokenize,
    Detokenize,
    CountTokens,
    Embeddings,
    Rerank,
    CohereRerank,
    JinaRerank,
]


def create_app(
    llm: LLM, name: str, *, access: Access, max_requests: int, adapters: Iterable[LoRARequest] = ()
) -> FastAPI:
    """The app has `llm` to itself for as long as it runs."""
    catalog = Catalog(llm, name, adapters)
    llm.prepare_grammars()
    metrics = Metrics(llm.engine)
    driver = Driver(llm.engine, metrics)
    service = Service(max_requests)
    generation = Generation(service, llm, catalog, driver)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        driver.start()
        yield
        driver.stop()

    async def refuse(request: Request, error: Exception) -> Response:
        refusal = _as_api_error(request, error)
        metrics.errors.labels(refusal.status).inc()
        return refusal.response(request.url.path)

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, refuse)
    app.add_middleware(_Guard, access, metrics)
    if access.origins:  # Outside the guard: a preflight has no key, and a page may read a refusal.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=sorted(access.origins),
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After"],
        )
    routes = app.router.routes
    routes += (service.route(each.path, partial(generation.handle, each)) for each in PROTOCOLS)
    routes += (service.query_route(each(llm, catalog, driver)) for each in QUERIES)

    @app.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": list(catalog.cards.values())}

    @app.get("/v1/models/{model:path}")
    async def describe_model(model: str) -> dict[str, Any]:
        return catalog.card(model)

    @app.get("/health")
    async def health() -> dict[str, str]:
        driver.check()
        return {"status": "ok"}

    @app.get("/metrics")
    async def report() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


def _as_api_error(request: Request, error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
    return ApiError(500, "the server failed on this request; its log has the cause")


class _Guard:
    """Applies `Access` before the body is read, and leaves the key's index in `request.state`."""

    def __init__(self, app: ASGIApp, access: Access, metrics: Metrics) -> None:
        self._app, self._access, self._metrics = app, access, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        handler = self._app
        if scope["type"] != "lifespan":
            try:
                key_index = self._access.admit(scope["path"], Headers(scope=scope))
                scope.setdefault("state", {})["key_index"] = key_index
            except ApiError as refusal:
                self._metrics.errors.labels(refusal.status).inc()
                handler = refusal.response(scope["path"])
        await handler(scope, receive, send)
