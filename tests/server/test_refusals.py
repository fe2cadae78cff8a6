"""A bad request gets a 4xx in OpenAI's shape, and harms no other."""

from contextlib import closing

import openai
import pytest

from braze import BrazeError, SamplingParams, errors
from braze.server import limits, listener
from tests.llm.families import asking, image_part, picture
from tests.server.serving import CHAT, ENDLESS, HELLO, TEXT, assert_refused, serving, wait_for

TOOL = {"type": "function", "function": {"name": "f"}}
REGEX = {"regex": "a"}
NUMBERS = "n", "max_tokens", "seed", "top_k", "logprobs", "best_of", "temperature", "top_p"


def chat(**fields):
    return CHAT, {"messages": HELLO} | fields


def text(**fields):
    return TEXT, {"prompt": "a"} | fields


BAD = [
    (chat(tools=[TOOL] * (limits.MAX_TOOLS + 1)), 400, "tools: .* 1000"),
    (chat(tools=[{"type": "custom", "custom": {}}]), 400, "tools.0.custom"),
    (chat(tool_choice="required"), 400, "tool_choice"),
    (chat(functions=[TOOL["function"]]), 400, "`functions` is not supported"),
    (chat(verbosity="low"), 400, "`verbosity`"),
    (chat(chat_template="{{ 1 }}"), 400, "`chat_template`"),
    (chat(reasoning_effort="some"), 400, "reasoning_effort"),
    (chat(response_format={"type": "json_schema"}), 400, "json_schema"),
    (chat(response_format={"type": "json_object"}, structured_outputs=REGEX), 400, "twice"),
    (chat(structured_outputs={"regex": "("}), 400, "cannot be enforced"),
    (chat(structured_outputs={"regex": "a" * limits.MAX_SCHEMA_BYTES}), 400, "bytes as JSON"),
    (chat(logit_bias={"261": 5}), 400, "logit_bias"),
    (chat(logit_bias={"1": True}), 400, "logit_bias.1"),
    (chat(logit_bias=dict.fromkeys(map(str, range(1025)), 1)), 400, "at most 1024"),
    (chat(bad_words=["a"] * 1025), 400, "bad_words"),
    (chat(prompt_logprobs=-1), 400, "prompt_logprobs"),
    (chat(prompt_logprobs=1, stream=True), 400, "cannot be streamed"),
    (text(prompt="a" * limits.MAX_TRUNCATED_BYTES, truncate_prompt_tokens=1), 400, "truncated"),
    (text(max_tokens=0), 400, "needs echo"),
    (text(prompt=[[1], [261]]), 400, "^prompt 1: "),
    (("/tokenize", {"prompt": "a", "model": "other"}), 404, "no model"),
    (("/tokenize", {"prompt": ["a"]}), 400, "prompt"),
    (("/detokenize", {"tokens": [261]}), 400, "token id 261"),
    (("/detokenize", {"tokens": [True]}), 400, "tokens.0"),
    (chat(max_token=5), 400, "`max_token`"),
    (chat(**dict.fromkeys(map(str, range(999)), 1)), 400, "`0` is not"),
    (chat(echo=True), 400, "`echo`"),
    (chat(messages=[HELLO[0] | {"tool_calls": [TOOL]}]), 400, "tool_calls.0.id"),
    (chat(messages=[{"role": "function", "content": ""}]), 400, "messages.0.role"),
    (chat(messages=[{"role": "user"}]), 400, "messages.0.content"),
    (chat(messages=[{"role": "user", "content": 5}]), 400, "'content'"),
    (chat(messages=asking({"type": "input_audio"})), 400, "input_audio"),
    (chat(messages=asking(image_part(picture(4, 4)))), 400, "takes only text"),
    (chat(messages=[]), 400, "empty"),
    (chat(messages=HELLO * (limits.MAX_MESSAGES + 1)), 400, "at most 4096"),
    (chat(messages=None), 400, "messages: Field required"),
    (chat(model="other"), 404, "no model 'other'"),
    (chat(n=limits.MAX_CHOICES + 1), 400, "n: .* 16"),
    (text(prompt=["a"] * 1025, n=2), 400, "at most 2048"),
    (chat(max_tokens=0), 400, "max_tokens"),
    (chat(max_tokens=100_000), 400, "exceed the context"),
    (chat(temperature=-1), 400, "temperature"),
    (chat(temperature="hot"), 400, "temperature"),
    (chat(seed=2**70), 400, "seed"),
    (chat(top_logprobs=3), 400, "needs logprobs"),
    (text(logprobs=21), 400, "logprobs"),
    (chat(stop=["a"] * 17), 400, "stop"),
    (chat(stop="a" * 257), 400, "stop"),
    (chat(stop=""), 400, "stop"),
    (text(prompt=[1, 261]), 400, "outside the vocabulary"),
    (text(prompt=[1, "a"]), 400, "list of integers"),
    (text(prompt={"prompt_token_ids": [1]}), 400, "prompt must be"),
    (text(prompt=[True, False]), 400, "list of integers"),
    (text(prompt=[[1], [2, True]]), 400, "list of integers"),
    (text(prompt=[1.0]), 400, "list of integers"),
    (text(stop_token_ids=[True]), 400, "stop_token_ids.0"),
    *((text(**{name: True}), 400, name) for name in NUMBERS),
    *((chat(**{name: True}), 400, name) for name in ("top_logprobs", "max_completion_tokens")),
    (text(cache_salt=""), 400, "cache_salt"),
    (text(prompt=[]), 400, "empty"),
    (text(prompt="a" * 1_000_000), 400, "far more than the context"),
    (text(prompt="\ud800"), 400, "not valid JSON"),
    ((TEXT, '{"prompt": "a", "temperature": NaN}'), 400, "not valid JSON"),
    ((TEXT, "[" * 100_000), 400, "not valid JSON"),
    ((TEXT, b"\xff"), 400, "not valid JSON"),
    ((TEXT, "[]"), 400, "JSON object"),
    ((TEXT, None), 405, "Not Allowed"),
    (("/v1/files", "{}"), 404, "/v1/files"),
]
EXTREME = [
    {"temperature": 1e-300},
    {"temperature": 1e300},
    {"top_k": 10**30, "top_p": 1e-300},
    {"repetition_penalty": 1e300, "logprobs": 20},
    {"repetition_penalty": 1e-300, "frequency_penalty": 2},
]


@pytest.mark.parametrize(("sent", "status", "message"), BAD, ids=[case[2] for case in BAD])
def test_a_bad_request(server, sent, status, message):
    assert_refused(server.send(*sent), status, message)


@pytest.mark.parametrize(
    ("kind", "status", "code"),
    [
        (errors.ArgumentError, 400, None),
        (errors.ModelError, 400, None),
        (errors.ContextLengthError, 400, "context_length_exceeded"),
        (errors.NumericalError, 500, "numerical_error"),
        (errors.OutOfMemoryError, 503, "out_of_memory"),
        (errors.StateError, 503, "engine_failed"),
    ],
)
def test_the_type_of_an_error_picks_the_status(server, monkeypatch, kind, status, code):
    def fail(*_, **__):
        raise kind("words about max_model_len")

    monkeypatch.setattr(server.llm, "prepare_prompt", fail)
    assert assert_refused(server.send(*text()), status, "words")["code"] == code


def test_bad_and_extreme_requests_leave_a_running_one_as_it_is(folder, offline, monkeypatch):
    running = []
    with serving(folder) as server:
        add = server.llm.engine.add
        monkeypatch.setattr(server.llm.engine, "add", lambda s: (running.extend(s), add(s)))
        with server.complete(**ENDLESS, seed=0, stream=True):
            for fields in EXTREME:
                assert server.send(*text(**fields))[0] == 200
            for sent, status, _ in BAD:
                assert server.send(*sent)[0] == status
            assert not running[0].finish_reason
    tokens = running[0].token_ids[running[0].prompt_length :]
    params = SamplingParams(max_tokens=len(tokens), seed=0, ignore_eos=True)
    assert tokens == offline.generate("a", params)[0].outputs[0].token_ids


def test_a_large_body_is_refused_before_it_is_sent(server):
    with closing(server.connect()) as connection:
        connection.request("POST", TEXT, headers={"Content-Length": str(limits.MAX_BODY_BYTES + 1)})
        response = connection.getresponse()
        assert_refused((response.status, response.read()), 413, "16,777,216 bytes")


def test_a_body_of_unstated_length_is_cut_off(server):
    pieces = (b" " * (1 << 20) for _ in range(17))
    assert_refused(server.send(TEXT, pieces), 413, "16,777,216 bytes")


def test_a_body_that_never_comes(server, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BODY_SECONDS", 0.05)
    assert_refused(server.send(TEXT, "{", {"Content-Length": "9"}), 408, "must arrive")


def test_a_full_queue_refuses_until_there_is_room(folder):
    with serving(folder, max_requests=2) as server:
        streams = [server.complete("a", max_tokens=99_000, stream=True) for _ in range(2)]
        with pytest.raises(openai.RateLimitError, match="limit of 2") as refusal:
            server.complete("a")
        assert refusal.value.response.headers["retry-after"] == "1"
        assert server.send("/health")[0] == 200
        assert server.metric("errors_total", status="429") == 1
        for stream in streams:
            stream.close()
        wait_for(lambda: server.aborted() == 2)
        assert server.complete("a").choices


def test_a_body_of_too_many_values_is_not_parsed(server):
    status, text = server.send("/v1/completions", b'{"x":[' + b"{}," * 600_000 + b"0]}")
    assert status == 413
    assert "commas and brackets" in text


def test_a_web_page_cannot_post_plain_text(server):
    body, page = {"prompt": "a", "max_tokens": 1}, {"Origin": "http://localhost:3000"}
    assert server.send("/v1/completions", body, page | {"Content-Type": "text/plain"})[0] == 415
    assert (
        server.send("/v1/completions", body, page | {"Content-Type": "application/json"})[0] == 200
    )


def test_a_port_is_taken_before_the_model_loads():
    with listener.bind("127.0.0.1", 0) as first, pytest.raises(BrazeError, match="cannot listen"):
        listener.bind("127.0.0.1", first.getsockname()[1])
