"""A real server on a loopback port, in a thread, so that tests can also see its engine."""

import http.client
import json
import re
import time
from contextlib import closing, contextmanager
from functools import cached_property
from socket import MSG_WAITALL, SO_SNDBUF, SOL_SOCKET

import anthropic
import openai
from prometheus_client.parser import text_string_to_metric_families

from braze import LLM, settings
from braze.server.access import Access
from braze.server.app import App
from braze.server.listener import Listener, bind

NAME = "org/tiny"
HELLO = [{"role": "user", "content": "Héllo"}]
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
ENDLESS = {"prompt": "a", "max_tokens": 99_000, "ignore_eos": True}


def wait_for(condition):
    """The deadline only turns a hang into a failure."""
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


class Server:
    def __init__(self, port, llm=None, api_key=None):
        self.port, self.llm, self.url = port, llm, f"http://127.0.0.1:{port}"
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=api_key or "none",
            max_retries=0,
            timeout=60,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    @cached_property
    def anthropic(self):
        return anthropic.Anthropic(
            base_url=self.url,
            api_key=self.client.api_key,
            max_retries=0,
            timeout=60,
            http_client=anthropic.DefaultHttpxClient(trust_env=False),
            _strict_response_validation=True,
        )

    def chat(self, messages=HELLO, **fields):
        return self.client.chat.completions.create(model=NAME, messages=messages, **fields)

    def complete(self, prompt, *, ignore_eos=True, cache_salt=None, **fields):
        extra = {"ignore_eos": ignore_eos, "cache_salt": cache_salt}
        return self.client.completions.create(model=NAME, prompt=prompt, extra_body=extra, **fields)

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)

    def send(self, path, body=None, headers=None):
        """The status and the text of a plain request: a GET if it has no body."""
        data = json.dumps(body) if isinstance(body, dict) else body
        with closing(self.connect()) as connection:
            connection.request("GET" if body is None else "POST", path, data, headers or {})
            response = connection.getresponse()
            return response.status, response.read().decode()

    @contextmanager
    def announcing(self, length, headers=None):
        """A connection whose request is admitted, and whose body of `length` is still to come."""
        fields = {"Content-Length": str(length), "Expect": "100-continue"} | (headers or {})
        with closing(self.connect()) as connection:
            connection.request("POST", TEXT, headers=fields)
            expected = b"HTTP/1.1 100 Continue\r\n\r\n"
            assert connection.sock.recv(len(expected), MSG_WAITALL) == expected
            yield connection

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.send("/metrics")[1])
        samples = (sample for family in families for sample in family.samples)
        return sum(
            sample.value
            for sample in samples
            if sample.name == f"braze_{name}" and labels.items() <= sample.labels.items()
        )

    def aborted(self):
        return self.metric("completions_total", finish_reason="abort")

    def sequences(self):
        return self.metric("sequences_running") + self.metric("sequences_waiting")


def load(folder, **options):
    """On one thread, since the clients need a core too."""
    with settings.override(compute_units=1):
        return LLM(folder, quantization="none", device="cpu", **options)


@contextmanager
def serving(folder, **options):
    sizes = "max_model_len", "kv_cache_tokens", "data_parallel_size"
    with load(folder, **{name: options.pop(name) for name in sizes if name in options}) as llm:
        with serving_model(llm, **options) as server:
            yield server


@contextmanager
def listening(*, keys=(), **allowed):
    """A server that is still without a model."""
    app = App(Access.for_address("127.0.0.1", keys, **allowed))
    with bind("127.0.0.1", 0) as socket:
        socket.setsockopt(SOL_SOCKET, SO_SNDBUF, 1 << 16)  # A client that lags soon fills it.
        server = Server(socket.getsockname()[1], None, *keys[:1])
        with Listener(app, socket) as listener:
            server.app, server.listener = app, listener
            with server.client:
                yield server
            wait_for(lambda: not app.open_requests)  # None is left to be cut off.
            assert listener.stop(30)


@contextmanager
def serving_model(llm, *, max_requests=256, adapters=(), **options):
    with listening(**options) as server:
        server.llm = llm
        server.app.serve_model(llm, NAME, max_requests=max_requests, adapters=adapters)
        yield server


def assert_refused(reply, status, message):
    error = json.loads(reply[1])["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert reply[0] == status, error
    assert re.search(message, error["message"])
    return error
