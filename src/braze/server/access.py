"""Who may use the server: API keys, and on loopback only local hosts and web pages."""

import ipaddress
import json
import os
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field
from hashlib import sha256
from typing import TYPE_CHECKING, Self
from urllib.parse import urlsplit

from braze.errors import ArgumentError
from braze.server.errors import ApiError

if TYPE_CHECKING:
    from starlette.datastructures import Headers

PROBE_PATHS = ("/health", "/metrics")  # They need no key.


@dataclass(frozen=True)
class Access:
    keys: tuple[str, ...] = field(default=(), repr=False)  # With none, no key is asked for.
    # What `Host` and `Origin` may name besides this machine. None allows any.
    hosts: frozenset[str] | None = frozenset()
    is_key_generated: bool = False
    origins: frozenset[str] = frozenset()  # The pages that may use the server, or "*" for all.

    @classmethod
    def for_address(
        cls,
        address: str,
        keys: Iterable[str] = (),
        *,
        given_host: str = "localhost",
        allowed_hosts: Iterable[str] = (),
        allowed_origins: Iterable[str] = (),
        allow_unauthenticated: bool = False,
    ) -> Self:
        """The rules for a server that is bound to the IP `address`, which `given_host` named."""
        keys = tuple(key.strip() for key in keys)
        if "" in keys:
            raise ArgumentError("--api-key is empty")
        if keys and allow_unauthenticated:
            raise ArgumentError("--allow-unauthenticated was given, but so was an API key")
        hosts = frozenset(map(_allowed_host, allowed_hosts))
        origins = frozenset(_origin(each) for text in allowed_origins for each in _listed(text))
        is_loopback = ipaddress.ip_address(address).is_loopback
        if is_loopback:
            hosts |= {given_host.lower().removesuffix(".")}
        is_exposed = not is_loopback or "*" in origins
        if is_key_generated := is_exposed and not (keys or allow_unauthenticated):
            keys = (f"sk-{secrets.token_urlsafe(32)}",)
        return cls(keys, hosts or None, is_key_generated, origins)

    def admit(self, path: str, headers: "Headers") -> int | None:
        """The index of the request's key, if it needs one. Raises if the request is refused."""
        self.check_hosts(headers, ["Host", "Origin"])
        if not self.keys or path in PROBE_PATHS:
            return None
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        for text in (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            given = text.encode("latin-1").strip()
            matches = [secrets.compare_digest(given, os.fsencode(key)) for key in self.keys]
            if any(matches):
                return matches.index(True)
        message = "the API key is missing or wrong; send `Authorization: Bearer KEY` or `x-api-key`"
        raise ApiError(401, message, code="invalid_api_key")

    def check_hosts(self, headers: "Headers", names: Iterable[str]) -> None:
        """A web page names itself in `Origin`, or in `Host` if it has pointed its name at us."""
        if self.hosts is None:
            return
        for header in names:
            for value in headers.getlist(header):
                if header == "Origin" and not self.origins.isdisjoint((value, "*")):
                    continue
                host = _host_of(value if header == "Origin" else f"//{value}")
                if not (_is_local(host) or (host and host in self.hosts)):
                    flags = "--allowed-host" + (" and --allowed-origins" * (header == "Origin"))
                    message = f"the {header} {value!r:.80} is not local; see {flags}"
                    raise ApiError(403, message, code="host_not_allowed")


def cache_salt(key_index: int | None, salt: str | None) -> bytes:
    """The key comes first, so no client's salt reaches into the prefix cache of another key."""
    return sha256(f"{key_index}:{salt or ''}".encode()).digest()


def _host_of(url: str) -> str:
    """In lower case, without the port. Empty if there is none."""
    try:
        return (urlsplit(url).hostname or "").removesuffix(".")
    except ValueError:
        return ""


def _allowed_host(text: str) -> str:
    host = _host_of(text.strip() if "//" in text else f"//{text.strip()}")
    if not host or any(mark in host for mark in "*, "):
        raise ArgumentError(f"--allowed-host takes one name, such as llm.example.com, not {text!r}")
    return host


def _listed(text: str) -> list[str]:
    """VLLM's flag takes a JSON list."""
    try:
        return list(map(str, json.loads(text))) if text.lstrip().startswith("[") else [text]
    except ValueError as error:
        raise ArgumentError(f"--allowed-origins {text!r} is not valid JSON: {error}") from None


def _origin(text: str) -> str:
    """As a browser spells it: in lower case, and with no slash or default port."""
    origin = text.strip().lower().removesuffix("/")
    scheme, _, address = origin.partition("://")
    if origin != "*" and (not _host_of(origin) or any(mark in address for mark in "/*, ?#@")):
        raise ArgumentError(
            f"--allowed-origins takes a page's origin, such as https://example.com, not {text!r}"
        )
    return origin.removesuffix({"http": ":80", "https": ":443"}.get(scheme, ""))


def _is_local(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return address.is_loopback or address.is_unspecified
