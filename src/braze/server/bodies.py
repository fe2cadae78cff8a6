"""Reading the bodies of requests, within a budget that they share."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any

from pydantic_core import from_json

from braze.server import limits
from braze.server.errors import ApiError

if TYPE_CHECKING:
    from fastapi import Request


class BodyReader:
    """For the event loop only."""

    def __init__(self) -> None:
        self._reserved = 0

    @asynccontextmanager
    async def read(self, request: "Request") -> AsyncIterator[bytearray]:
        """The body, which counts against the budget until the block ends and empties it.

        A body whose stated length has no room is refused before any of it is read. Only bytes
        that have come take room, or a few stalled uploads would keep every other out.
        """
        # Any web page may post plain text, but JSON needs a preflight.
        kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        if "origin" in request.headers and kind != "application/json":
            raise ApiError(415, "a request from a browser must have the type application/json")
        data, reserved = bytearray(), 0
        try:
            self._check_room(int(request.headers.get("content-length", 0)), reserved)
            try:
                async with asyncio.timeout(limits.MAX_BODY_SECONDS):
                    async for piece in request.stream():
                        growth = self._check_room(len(data) + len(piece), reserved)
                        reserved, self._reserved = reserved + growth, self._reserved + growth
                        data += piece
            except TimeoutError:
                message = f"the body must arrive within {limits.MAX_BODY_SECONDS} s"
                raise ApiError(408, message) from None
            yield data
        finally:
            self._reserved -= reserved
            data.clear()

    def _check_room(self, size: int, reserved: int) -> int:
        """How much more of the budget a body of `size` needs. Raises if there is not as much."""
        if size > limits.MAX_BODY_BYTES:
            raise ApiError(413, f"the body may be at most {limits.MAX_BODY_BYTES:,} bytes")
        if size <= max(reserved, limits.SMALL_BODY_BYTES):
            return 0
        if self._reserved + size - reserved > limits.BODY_BUDGET_BYTES:
            message = (
                f"large bodies may take {limits.BODY_BUDGET_BYTES:,} bytes together, and others "
                "leave no room for this one now"
            )
            raise ApiError(429, message, code="body_budget_full")
        return size - reserved


def parse_json(data: bytearray) -> dict[str, Any]:
    """The parser holds the GIL throughout, so what would keep it long is refused first."""
    if sum(map(data.count, (b",", b"[", b"{"))) > limits.MAX_BODY_VALUES:
        message = f"the body may hold at most {limits.MAX_BODY_VALUES:,} commas and brackets"
        raise ApiError(413, message)
    if _has_more_objects(data, limits.MAX_BODY_OBJECTS):
        message = (
            f"the body may hold at most {limits.MAX_BODY_OBJECTS:,} strings, arrays and objects"
        )
        raise ApiError(413, message)
    try:
        fields = from_json(data, allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "the body must be a JSON object")
    return fields


def _has_more_objects(data: bytearray, limit: int) -> bool:
    """Counts strings, arrays and objects. Quotes and brackets inside a string are only text."""
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    strings = unescaped.count(b'"') // 2
    if strings > limit:
        return True
    between_strings = b"".join(unescaped.split(b'"')[::2])
    return strings + between_strings.count(b"[") + between_strings.count(b"{") > limit
