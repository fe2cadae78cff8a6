"""Who may use the server: API keys, and on loopback only local hosts and web pages."""

import ipaddress
import os
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from braze.errors import ArgumentError
from braze.server.errors import ApiError

_OPEN_PATHS = ("/health", "/metrics")


@dataclass(frozen=True)
class Access:
    keys: tuple[str, ...] = field(default=(), repr=False)  # With none, no key is asked for.
    # What `Host` and `Origin` may name besides this machine. None allows any.
    hosts: frozenset[str] | None = frozenset()
    is_key_generated: bool = False

    @classmethod
    def for_address(
        cls,
        address: str,
        keys: Iterable[str] = (),
        *,
        given_host: str = "localhost",
        allowed_hosts: Iterable[str] = (),
        allow_unauthenticated: bool = False,
    ) -> Self:
        """The rules for a server that is bound to the IP `address`, which `given_host` named."""
        keys = tuple(key.strip() for key in keys)
        if "" in keys:
            raise ArgumentError("--api-key is empty")
        if keys and allow_unauthenticated:
            raise ArgumentError("--allow-unauthenticated was given, but so was an API key")
        hosts = frozenset(map(_allowed_host, allowed_hosts))
        if ipaddress.ip_address(address).is_loopback:
            return cls(keys, hosts | {given_host.lower().removesuffix(".")})
        if keys or allow_unauthenticated:
            return cls(keys, hosts or None)
        return cls((f"sk-{secrets.token_urlsafe(32)}",), hosts or None, is_key_generated=True)

    def admit(self, path: str, headers: Headers) -> int | None:
        """The index of the request's key, if it needs one. Raises if the request is refused."""
        self._check_hosts(headers)
        if not self.keys or path in _OPEN_PATHS:
            return None
        scheme, _, given = headers.get("authorization", "").encode("latin-1").partition(b" ")
        matches = [secrets.compare_digest(given.strip(), os.fsencode(key)) for key in self.keys]
        if scheme.lower() != b"bearer" or not any(matches):
            message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
            raise ApiError(401, message, code="invalid_api_key")
        return matches.index(True)

    def _check_hosts(self, headers: Headers) -> None:
        """A web page names itself in `Origin`, or in `Host` if it has pointed its name at us."""
        if self.hosts is None:
            return
        for header in ("Host", "Origin"):
            for value in headers.getlist(header):
                host = _host_of(value if header == "Origin" else f"//{value}")
                if not (_is_local(host) or (host and host in self.hosts)):
                    message = f"the {header} {value!r:.80} is not local; see --allowed-host"
                    raise ApiError(403, message, code="host_not_allowed")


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


def _is_local(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return address.is_loopback or address.is_unspecified
