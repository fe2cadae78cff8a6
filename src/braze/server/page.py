"""The chat page: the files under `static/`. They hold nothing of the model, and need no key."""

from collections.abc import Iterator
from importlib.resources import files
from pathlib import PurePosixPath

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

# Not from `mimetypes`: Windows's registry may call a script text/plain, and it would not run.
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    *(f"{directive} 'none'" for directive in ("base-uri", "form-action", "frame-ancestors")),
    "require-trusted-types-for 'script'",  # With no policy allowed, no string can become markup.
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",  # Or the hosts of an answer's links would be looked up.
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


def page_routes() -> Iterator[Route]:
    for file in (files(__package__) / "static").iterdir():
        if media_type := _MEDIA_TYPES.get(PurePosixPath(file.name).suffix):
            path = "/" if file.name == "index.html" else f"/static/{file.name}"
            yield _route(path, file.read_bytes(), media_type)


def _route(path: str, content: bytes, media_type: str) -> Route:
    async def send_file(_: Request) -> Response:
        return Response(content, media_type=media_type, headers=_HEADERS)

    return Route(path, send_file)
