"""Refusals and failures, in OpenAI's shape or Anthropic's."""

from typing import TYPE_CHECKING, Any, Self

from braze import errors

if TYPE_CHECKING:
    from fastapi.responses import JSONResponse

# The status and code of each kind of error. The nearest base class decides.
_STATUSES: dict[type, tuple[int, str | None]] = {
    errors.BrazeError: (400, None),
    errors.ContextLengthError: (400, "context_length_exceeded"),
    errors.NumericalError: (500, "numerical_error"),
    errors.DeviceError: (500, None),
    errors.OutOfMemoryError: (503, "out_of_memory"),
    errors.BusyError: (429, "grammar_budget_full"),
    errors.RankError: (503, "engine_failed"),
    errors.StateError: (503, "engine_failed"),
}
_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_KINDS = _KINDS | {404: "not_found_error", 408: "timeout_error", 413: "request_too_large"}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, *, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    @classmethod
    def of(cls, error: "errors.BrazeError | ApiError", prefix: str = "") -> Self:
        """What the client is told. It has no traceback, which would keep a large body alive."""
        if isinstance(error, ApiError):
            return cls(error.status, f"{prefix}{error}", code=error.code, param=error.param)
        status, code = next(_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES)
        return cls(status, f"{prefix}{error}", code=code)

    def body(self) -> dict[str, Any]:
        kind = _KINDS.get(
            self.status, "server_error" if self.status >= 500 else "invalid_request_error"
        )
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_KINDS.get(
            self.status, "api_error" if self.status >= 500 else "invalid_request_error"
        )
        # Clients look for these words, and then shorten the conversation.
        prefix = "prompt is too long: " if self.code == "context_length_exceeded" else ""
        return {"type": "error", "error": {"type": kind, "message": f"{prefix}{self}"}}

    def response(self, path: str) -> "JSONResponse":
        """In the shape that the clients of `path` read."""
        from fastapi.responses import JSONResponse

        body = self.anthropic_body() if path.startswith("/v1/messages") else self.body()
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
        if self.code == "model_loading":
            headers[503] = {"Retry-After": "5"}
        return JSONResponse(body, self.status, headers.get(self.status))
