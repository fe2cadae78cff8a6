"""The guards and budgets hold on every route, whatever its wire format."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import anthropic
import openai
import pytest

from braze.server import app, limits
from tests.server.scripted import SCHEMA
from tests.server.serving import CHAT, HELLO, MESSAGES, NAME, RESPONSES, TEXT, wait_for

PATHS = [each.path for each in (*app.PROTOCOLS, *app.QUERIES)]
SECRET = [{"role": "user", "content": "a secret " * 10}]
BODIES = {
    CHAT: {"messages": SECRET, "max_tokens": 1},
    TEXT: {"prompt": SECRET[0]["content"], "max_tokens": 1},
    RESPONSES: {"input": SECRET, "max_output_tokens": 1},
    MESSAGES: {"messages": SECRET, "max_tokens": 1},
}
KEY = {"x-api-key": "first"}


def endless(path):
    limit = "max_output_tokens" if path == RESPONSES else "max_tokens"
    return BODIES[path] | {limit: 99_000, "ignore_eos": True}


@pytest.mark.parametrize("path", PATHS)
def test_the_guards_come_before_the_body(guarded, path):
    page = {"Origin": "http://localhost:3000", "Content-Type": "text/plain"}
    for status, body, headers in [
        (401, "{}", {}),
        (401, "{}", {"x-api-key": "firs"}),
        (403, "{}", KEY | {"Host": "example.com"}),
        (403, "{}", KEY | {"Origin": "https://example.com"}),
        (415, "{}", KEY | page),
        (413, b"", KEY | {"Content-Length": str(limits.MAX_BODY_BYTES + 1)}),
        (400, '{"surprise": 1}', KEY),
        (400, "[", KEY),
    ]:
        got, text = guarded.send(path, body, headers)
        assert got == status
        assert json.loads(text).keys() == ({"type", "error"} if MESSAGES in path else {"error"})


@pytest.mark.parametrize("path", BODIES)
def test_each_key_and_salt_has_its_own_prefix_cache(guarded, path):
    def is_cached(key, salt):
        body = BODIES[path] | {"cache_salt": salt and salt + path}
        usage = json.loads(guarded.send(path, body, key)[1])["usage"]
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
        return (details["cached_tokens"] if details else usage["cache_read_input_tokens"]) > 0

    keys = KEY, {"Authorization": "Bearer second"}
    clients = [(key, salt) for key in keys for salt in ("a", "first", "0:")]
    assert not any(is_cached(*client) for client in clients)
    assert all(is_cached(*client) for client in clients)


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_disconnects_frees_its_pages(server, path, stream):
    aborted = server.aborted()
    with closing(server.connect()) as connection:
        connection.request("POST", path, json.dumps(endless(path) | {"stream": stream}))
        wait_for(lambda: server.metric("sequences_running") == 1)
    wait_for(lambda: server.aborted() == aborted + 1)
    wait_for(lambda: not server.sequences())


def test_a_failure_in_a_stream_reaches_each_client_as_an_error(server, monkeypatch):
    monkeypatch.setattr(limits, "ANSWER_BUDGET_TOKENS", 5)
    monkeypatch.setattr(limits, "SMALL_ANSWER_TOKENS", 5)
    fields = {"model": NAME, "stream": True, "extra_body": {"ignore_eos": True}}
    with pytest.raises(openai.APIError, match="answers may hold"):
        list(server.client.responses.create(input="Hi", **fields))
    with pytest.raises(anthropic.APIError, match="answers may hold"):
        list(server.anthropic.messages.create(messages=HELLO, max_tokens=999, **fields))
    with pytest.raises(openai.RateLimitError, match="answers may hold"):
        server.complete("a" * 99, max_tokens=1, echo=True, logprobs=1)


def test_a_slow_grammar_holds_up_no_other_request(server, monkeypatch):
    entered, release, new_request = threading.Event(), threading.Event(), server.llm.new_request

    def slowly(prompt, params, *rest):
        if params.seed == 7:
            entered.set()
            assert release.wait(30)
        return new_request(prompt, params, *rest)

    def large(body):
        return json.dumps(body).ljust(limits.SMALL_BODY_BYTES + 1)

    monkeypatch.setattr(server.llm, "new_request", slowly)
    plain = BODIES[CHAT]
    structured = plain | {"structured_outputs": {"json": SCHEMA}}
    with ThreadPoolExecutor(1) as client:
        slow = client.submit(server.send, CHAT, large(structured | {"seed": 7}))
        try:
            assert entered.wait(30)
            for body in (plain, large(plain), structured, large(structured)):
                assert server.send(CHAT, body)[0] == 200
            assert server.send("/health")[0] == 200
        finally:
            release.set()
        assert slow.result()[0] == 200


@pytest.mark.parametrize("depth", [90, 190])
def test_deeply_nested_values_are_answered_or_refused(agent, depth):
    nested = {"type": "string"}
    for _ in range(depth):
        nested = {"items": nested}
    function = {"name": "f", "parameters": {"type": "object", "properties": {"a": nested}}}
    use = {"type": "tool_use", "id": "1", "name": "f", "input": nested}
    for path, fields in [
        (CHAT, {"tools": [{"type": "function", "function": function}]}),
        (CHAT, {"structured_outputs": {"json": nested}}),
        (CHAT, {"messages": [{"role": "user", "content": [nested]}]}),
        (CHAT, {"tool_choice": nested, "chat_template_kwargs": nested}),
        (RESPONSES, {"tools": [{"type": "function", **function}]}),
        (MESSAGES, {"messages": [*HELLO, {"role": "assistant", "content": [use]}, *HELLO]}),
    ]:
        assert agent.send(path, BODIES[path] | fields)[0] in (200, 400)
