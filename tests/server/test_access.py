"""Keys, the prefix cache of each, and which hosts and web pages may use the server."""

from contextlib import closing, contextmanager
from types import SimpleNamespace
from unittest.mock import MagicMock, Mock

import openai
import pytest
from starlette.datastructures import Headers
from typer.testing import CliRunner

from braze import BrazeError
from braze.cli.commands import app
from braze.server.access import Access
from braze.server.errors import ApiError
from tests.llm.checkpoints import random_tokens
from tests.server.serving import NAME, TEXT, assert_refused

LOCAL = ["localhost", "LOCALHOST.:80", "app.localhost:1", "127.0.0.1:8000", "127.1.2.3", "[::1]:80"]
FOREIGN = ["example.com", "localhost.example.com", "127.0.0.1.example.com:80", "192.0.2.1", "[", ""]


def test_a_key_guards_v1(guarded):
    assert guarded.chat(max_tokens=1).choices
    assert guarded.client.with_options(api_key="second").models.list().data
    for wrong in ("wrong", "firs", "first second"):
        with pytest.raises(openai.AuthenticationError, match="API key"):
            guarded.client.with_options(api_key=wrong).models.list()
    assert guarded.send(TEXT, {"prompt": "a"})[0] == 401
    assert guarded.send("/v1/models", headers={"Authorization": "Bearer \xe9"})[0] == 401
    assert guarded.send("/health")[0] == guarded.send("/metrics")[0] == 200


def test_with_no_salt_each_key_has_its_own_prefix_cache(guarded):
    def is_cached(key):
        client = guarded.client.with_options(api_key=key)
        reply = client.completions.create(model=NAME, prompt=random_tokens(100), max_tokens=1)
        return reply.usage.prompt_tokens_details.cached_tokens > 0

    assert [is_cached(key) for key in ("first", "second") * 2] == [False, False, True, True]


def test_a_salt_divides_the_cache_with_no_key_too(server):
    usages = [server.complete(random_tokens(100), cache_salt=salt).usage for salt in "aba"]
    assert [usage.prompt_tokens_details.cached_tokens > 0 for usage in usages] == [0, 0, 1]


@pytest.mark.parametrize("path", ["/v1/models", "/metrics", "/health"])
def test_on_loopback_only_local_hosts_and_pages_are_served(server, path):
    for host in LOCAL:
        assert server.send(path, headers={"Host": host, "Origin": f"http://{host}"})[0] == 200
    for host in FOREIGN:
        assert_refused(server.send(path, headers={"Host": host}), 403, "Host .* not local")
    for origin in ("null", *(f"https://{host}" for host in FOREIGN)):
        assert_refused(server.send(path, headers={"Origin": origin}), 403, "Origin .* not local")


def test_a_foreign_page_cannot_generate(server):
    headers = {"Origin": "https://example.com", "Content-Type": "application/json"}
    assert_refused(server.send(TEXT, {"prompt": "a"}, headers), 403, "--allowed-host")


def test_a_proxys_name_can_be_allowed(guarded):
    proxied = {"Host": "llm.example.com", "Origin": "https://llm.example.com:8443"}
    assert guarded.send("/health", headers=proxied)[0] == 200
    assert guarded.send("/health", headers={"Host": "other.example.com"})[0] == 403


def test_only_an_allowed_page_may_read_answers(guarded, server):
    def send(server, method, origin, **headers):
        headers |= {"Origin": origin, "Content-Type": "application/json"}
        if method == "OPTIONS":
            headers["Access-Control-Request-Method"] = "POST"
            headers["Access-Control-Request-Headers"] = "authorization, x-stainless-os"
        with closing(server.connect()) as connection:
            connection.request(method, TEXT, '{"prompt": "a", "max_tokens": 1}', headers)
            response = connection.getresponse()
            return response.status, response.getheader("Access-Control-Allow-Origin")

    page, key = "https://app.example.com", {"Authorization": "Bearer first"}
    assert send(guarded, "OPTIONS", page) == send(guarded, "POST", page, **key) == (200, page)
    assert send(guarded, "POST", page) == (401, page)
    assert send(guarded, "POST", page, Host="app.example.com", **key) == (403, page)
    for other in ("http://app.example.com", f"{page}:8443", f"{page}.example.org", "null"):
        assert send(guarded, "OPTIONS", other) == (400, None)
        assert send(guarded, "POST", other, **key) == (403, None)
    assert send(server, "OPTIONS", page) == (403, None)


def test_when_any_page_is_allowed_a_key_is_made_unless_waived():
    access = Access.for_address("127.0.0.1", allowed_origins=['["*", "HTTP://a.example:80"]'])
    assert access.origins == {"*", "http://a.example"}
    page = {"Origin": "https://example.com"}
    assert access.admit(TEXT, Headers(page | {"x-api-key": access.keys[0]})) == 0
    with pytest.raises(ApiError, match="API key"):
        access.admit(TEXT, Headers(page))
    waived = Access.for_address("127.0.0.1", allowed_origins=["*"], allow_unauthenticated=True)
    assert waived.admit(TEXT, Headers(page)) is None


@pytest.mark.parametrize("address", ["0.0.0.0", "::", "192.0.2.1"])
def test_beyond_loopback_a_key_is_made_unless_one_is_given_or_waived(address):
    def admit(access, key):
        return access.admit(TEXT, Headers({"Host": "gpu-box", "Authorization": f"Bearer {key}"}))

    made, other = Access.for_address(address), Access.for_address(address)
    assert admit(made, made.keys[0]) == 0
    for key in ("", other.keys[0]):
        with pytest.raises(ApiError, match="API key"):
            admit(made, key)
    assert Access.for_address(address, ["mine"]).keys == ("mine",)
    assert admit(Access.for_address(address, allow_unauthenticated=True), "") is None


def test_the_command_prints_the_key_that_it_made(folder, monkeypatch):
    """Nothing listens: the socket is a stand-in that claims an outside address."""
    served = []

    @contextmanager
    def bind(host, port):
        yield SimpleNamespace(getsockname=lambda: (host, port))

    monkeypatch.setattr("braze.cli.options.import_engine", lambda: None)
    monkeypatch.setattr("braze.server.listener.bind", bind)
    listener = MagicMock()
    listener.return_value.__exit__.return_value = False  # Or it would swallow errors.
    monkeypatch.setattr("braze.server.listener.Listener", listener)
    monkeypatch.setattr("braze.server.app.App", lambda access: served.append(access) or Mock())
    command = ["serve", str(folder), "--quantization", "none", "--host", "192.0.2.1"]
    command += [
        "--enable-auto-tool-choice",
        "--tool-call-parser=hermes",
        "--reasoning-parser=qwen3",
    ]
    command += ["--gpu-memory-utilization=0.9", "--max-num-seqs=8", "--enforce-eager"]
    keyed = ["--api-key", "a", "--api-key", "b", "--allowed-origins", "https://example.com"]
    flags = [], ["--allow-unauthenticated"], keyed
    said = [CliRunner().invoke(app, command + each).stderr for each in flags]
    assert said == [f"API key, made for this run: {served[0].keys[0]}\n", "", ""]
    assert [access.keys for access in served[1:]] == [(), ("a", "b")]
    assert served[2].origins == {"https://example.com"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keys": ["a", " "]}, "is empty"),
        ({"keys": ["a"], "allow_unauthenticated": True}, "so was an API key"),
        ({"allowed_hosts": ["*"]}, "one name"),
        ({"allowed_hosts": ["a.com,b.com"]}, "one name"),
        ({"allowed_origins": ["example.com"]}, "a page's origin"),
        ({"allowed_origins": ["https://example.com/chat"]}, "a page's origin"),
        ({"allowed_origins": ["https://*.example.com"]}, "a page's origin"),
        ({"allowed_origins": ["[*]"]}, "not valid JSON"),
    ],
)
def test_options_that_make_no_sense(options, message):
    with pytest.raises(BrazeError, match=message):
        Access.for_address("127.0.0.1", **options)
