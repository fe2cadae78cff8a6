"""One line of log for each request: what became of it, and never its text or its key."""

from __future__ import annotations

import logging
import re
import time
import traceback
import uuid
from collections.abc import Collection
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING
from urllib.parse import quote

from braze.server.errors import ApiError
from braze.server.job import Job

if TYPE_CHECKING:  # The protocols import this module, and they also run without a web framework.
    from starlette.types import ASGIApp, Message, Receive, Scope, Send

_CLIENT_CLOSED_REQUEST = 499  # nginx's status for a client that left before any response
_MAX_VALUE_LENGTH = 100
_FIELD_NAME = re.compile(r"[a-z0-9_.]{1,40}")

_log = logging.getLogger(__name__)


@dataclass
class RequestRecord:
    """It holds nothing large, since a connection's timers keep it beyond the request's end."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    began: float = field(default_factory=time.monotonic)
    status: int | None = None
    is_sent: bool = False  # to its last byte
    model: str | None = None
    _error_status: int | None = None
    _fields: dict[str, object] = field(default_factory=dict)

    def note_status(self, status: int) -> None:
        self.status = status
        if status >= 400 and self._error_status is None:  # The CORS middleware makes its own.
            self.note_error(ApiError(status, ""))

    def note_error(self, error: ApiError) -> None:
        """Its message may quote the request, so that is left out."""
        self._error_status = error.status
        self._fields["error"] = error.code or error.body()["error"]["type"]
        if error.param and _FIELD_NAME.fullmatch(error.param):
            self._fields["param"] = error.param

    def note_job(self, job: Job) -> None:
        usage, fields = job.usage(), self._fields
        fields["prompt_tokens"], fields["cached_tokens"] = usage.prompt_tokens, usage.cached_tokens
        fields["output_tokens"] = usage.generated_tokens
        if job.first_token_time is not None:
            fields["first_token_ms"] = round((job.first_token_time - self.began) * 1000)
        if reasons := {each.finish_reason for each in job.sequences if each.finish_reason}:
            fields["finish"] = ",".join(sorted(reasons))

    @property
    def outcome(self) -> str:
        if self._error_status is None:
            return "ok" if self.is_sent else "disconnected"
        is_refusal = self._error_status < 500 or self._fields["error"] == "model_loading"
        return "refused" if is_refusal else "failed"

    def line(self, scope: Scope) -> str:
        key_index, client = scope.get("state", {}).get("key_index"), scope.get("client")
        given_id = dict(scope["headers"]).get(b"x-request-id", b"")
        fields = {
            "outcome": self.outcome,
            **self._fields,
            "total_ms": round((time.monotonic() - self.began) * 1000),
            "model": self.model,
            "client": client[0] if client else None,
            "key": None if key_index is None else key_index + 1,
            "id": self.id,
            "client_request_id": given_id.decode("latin-1") or None,
        }
        head = scope["method"], scope["path"], self.status or _CLIENT_CLOSED_REQUEST
        pairs = (f"{name}={_escape(value)}" for name, value in fields.items() if value is not None)
        return " ".join([*map(_escape, head), *pairs])


_current: ContextVar[RequestRecord] = ContextVar("request")


def current_request() -> RequestRecord:
    """That of the running task. Where no HTTP request is being served, a new one each time."""
    return _current.get(None) or RequestRecord()


class RequestLog:
    """Middleware that gives each request its id, and logs it when it ends, however it ends."""

    def __init__(self, app: ASGIApp, quiet_paths: Collection[str]) -> None:
        """Probes come all day, so `quiet_paths` are logged at the debug level unless they fail."""
        self._app, self._quiet_paths = app, quiet_paths
        self.open_requests = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        record = RequestRecord()

        async def watched_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.note_status(message["status"])
                # OpenAI's clients read the first, and Anthropic's the second.
                ids = [(name, record.id.encode()) for name in (b"x-request-id", b"request-id")]
                message = {**message, "headers": [*message.get("headers", ()), *ids]}
            elif not message.get("more_body"):
                record.is_sent = True
            await send(message)

        token, trace = _current.set(record), ""
        self.open_requests += 1
        try:
            await self._app(scope, receive, watched_send)
        except Exception as error:  # The client has had its 500, unless a stream had begun.
            record.note_error(ApiError(500, "", code=type(error).__name__))
            trace = "\n" + "".join(traceback.format_tb(error.__traceback__))
        finally:
            self.open_requests -= 1
            _current.reset(token)
            if _log.isEnabledFor(level := self._level(record, scope["path"])):
                _log.log(level, "%s%s", record.line(scope), trace)

    def _level(self, record: RequestRecord, path: str) -> int:
        if record.outcome == "failed":
            return logging.ERROR
        is_routine = record.outcome != "refused" or record.status == 503
        if is_routine and path in self._quiet_paths:
            return logging.DEBUG
        return logging.WARNING if record.outcome == "refused" else logging.INFO


def _escape(value: object) -> str:
    """As in a URL, so that what a client sent can start neither a line nor a field."""
    return quote(str(value)[:_MAX_VALUE_LENGTH], safe="/:,", errors="replace")
