"""A model on a running server, for `braze chat URL`. Nothing here imports PyTorch."""

import http.client
import ipaddress
import json
import time
import urllib.error
import urllib.request
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

from braze.cli.display import escaped, notice
from braze.cli.talk import Answer, Message, Piece, user_message
from braze.errors import ArgumentError, BrazeError, ContextLengthError, StateError

_LISTING_SECONDS = 10
_POLL_SECONDS = 0.5
_MAX_READ_BYTES = 64 << 20  # of a line or a body


class _LoadingError(StateError):
    pass


class RemoteModel:
    """`temperature` is the user's, and `usual_temperature` is for a model that has none."""

    def __init__(
        self,
        url: str,
        key: str | None,
        name: str | None,
        temperature: float | None,
        usual_temperature: float,
    ) -> None:
        self._root, is_local = _root_of(url)
        if key and not (key.isascii() and key.isprintable()):
            raise ArgumentError("the API key may hold only printable ASCII")
        self._key = key
        proxies = urllib.request.ProxyHandler({} if is_local else None)
        self._opener = urllib.request.build_opener(proxies)
        card = self._card(name)
        self.name: str = card["id"]
        self.context: int | None = card.get("max_model_len")
        if temperature is None and "sampling_defaults" in card:
            temperature = card["sampling_defaults"].get("temperature", usual_temperature)
        self._temperature = temperature
        if not self._counts_tokens():
            self.context = None
            notice("This server does not count tokens, so old turns are never dropped.")

    def count(self, messages: list[Message]) -> int:
        with self._open("/tokenize", {"model": self.name, "messages": messages}) as response:
            return int(json.loads(response.read(_MAX_READ_BYTES))["count"])

    def stream(
        self, prompt: Any, max_tokens: int | None, answer: Answer
    ) -> Generator[Piece, None, None]:
        fields = {"model": self.name, "messages": prompt, "max_tokens": max_tokens}
        fields |= {"temperature": self._temperature, "stream": True}
        fields["stream_options"] = {"include_usage": True}
        given = {name: value for name, value in fields.items() if value is not None}
        with self._open("/v1/chat/completions", given) as response:
            while line := response.readline(_MAX_READ_BYTES):
                kind, _, data = line.strip().partition(b":")
                if kind == b"data" and data.strip() == b"[DONE]":
                    return
                if kind == b"data":
                    yield from _pieces(json.loads(data), answer)
        raise StateError(f"{self._root} closed the connection before the answer's end")

    def _counts_tokens(self) -> bool:
        try:
            return bool(self.context and self.count([user_message("Hi")]))
        except StateError:
            return False

    def _card(self, name: str | None) -> dict[str, Any]:
        """Of the model of that name, or else of the server's first."""
        try:
            with self._open("/v1/models", None, _LISTING_SECONDS) as response:
                listed = json.loads(response.read(_MAX_READ_BYTES))["data"]
                cards: dict[str, dict[str, Any]] = {each["id"]: each for each in listed}
        except _LoadingError:
            self._wait_until_loaded()
            return self._card(name)
        if card := cards.get(name or next(iter(cards), "")):
            return card
        known = escaped(", ".join(cards)[:400]) or "none"
        raise ArgumentError(f"{self._root} has no model {name or ''!r}; it has {known}")

    def _wait_until_loaded(self) -> None:
        notice("Waiting for the server to load its model.")
        while True:
            time.sleep(_POLL_SECONDS)
            with suppress(_LoadingError), self._open("/health", None, _LISTING_SECONDS):
                return

    @contextmanager
    def _open(
        self, path: str, fields: dict[str, Any] | None, seconds: float | None = None
    ) -> Iterator[http.client.HTTPResponse]:
        """What goes wrong in reading the response, too, becomes an error of ours."""
        data = None if fields is None else json.dumps(fields).encode()
        url = self._root + path
        request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
        if self._key:  # A redirect may lead to another host.
            request.add_unredirected_header("Authorization", f"Bearer {self._key}")
        try:
            with self._opener.open(request, timeout=seconds) as response:
                yield response
        except BrazeError:
            raise
        except urllib.error.HTTPError as refusal:
            with refusal:
                raise _error_of(url, refusal.code, refusal.read(1 << 16)) from None
        except (OSError, http.client.HTTPException) as error:
            reason = escaped(str(getattr(error, "reason", error)))
            raise StateError(f"no answer from {self._root}: {reason}") from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise StateError(f"{url} does not answer as OpenAI's API does") from None


def _root_of(url: str) -> tuple[str, bool]:
    """The address before `/v1`, and whether it is this machine's, which no proxy can reach."""
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        host, _ = parts.hostname, parts.port  # The second raises if it is no number.
    except ValueError as error:
        raise ArgumentError(f"the URL is not valid: {error}") from None
    if not host or parts.username is not None:
        raise ArgumentError("give a URL such as http://localhost:8000, and any key as --api-key")
    path = parts.path.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1")
    try:
        address = ipaddress.ip_address(host)
        is_local = address.is_loopback or address.is_unspecified
    except ValueError:
        is_local = host == "localhost"
    return f"{parts.scheme}://{parts.netloc}{path}", is_local


def _pieces(chunk: dict[str, Any], answer: Answer) -> Iterator[Piece]:
    if error := chunk.get("error"):
        raise StateError(escaped(f"the server failed: {error['message']}"))
    if usage := chunk.get("usage"):
        answer.prompt_tokens, answer.tokens = usage["prompt_tokens"], usage["completion_tokens"]
        answer.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    for choice in chunk["choices"]:
        delta = choice["delta"]
        answer.is_cut_off = choice.get("finish_reason") == "length"
        if reasoning := delta.get("reasoning") or delta.get("reasoning_content"):
            yield Piece(reasoning, is_reasoning=True)
        if content := delta.get("content"):
            yield Piece(content, is_reasoning=False)


def _error_of(url: str, status: int, body: bytes) -> BrazeError:
    try:
        error = json.loads(body)["error"]
        message, code = escaped(error["message"]), error.get("code")
    except (ValueError, LookupError, TypeError, AttributeError):
        message, code = f"{url} answered with the status {status}", None
    if status == 401:
        return StateError(
            "the server's API key is missing or wrong; give --api-key or BRAZE_API_KEY"
        )
    if code == "model_loading":
        return _LoadingError(message)
    if code == "context_length_exceeded" or status == 413:
        return ContextLengthError(message)
    return ArgumentError(message) if status == 400 else StateError(message)
