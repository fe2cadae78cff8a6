"""Large bodies and large answers take bounded memory, and hold up nobody else."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import openai
import pytest

from braze import SamplingParams
from braze.server import bodies, limits
from braze.server.protocols import chat
from tests.server.serving import CHAT, ENDLESS, HELLO, TEXT, assert_refused, serving, wait_for

SMALL = {"prompt": "a", "max_tokens": 1}
LARGE = json.dumps(SMALL).encode().ljust(limits.SMALL_BODY_BYTES + 1)
WORDY = {"messages": HELLO, "ignore_eos": True, "seed": 0, "logprobs": True, "top_logprobs": 20}


def test_large_bodies_share_a_budget_and_are_refused_unread(server, monkeypatch):
    monkeypatch.setattr(limits, "BODY_BUDGET_BYTES", 2 * len(LARGE) + 1)
    with ExitStack() as stack:
        uploads = [stack.enter_context(server.announcing(len(LARGE) + 1)) for _ in range(2)]
        assert server.send(TEXT, LARGE)[0] == 200  # What has not come takes no room.
        reader, reserved = bodies.BodyReader._check_room, threading.Semaphore(0)

        def counted(self, size, before):
            if growth := reader(self, size, before):
                reserved.release()
            return growth

        monkeypatch.setattr(bodies.BodyReader, "_check_room", counted)
        for upload in uploads:
            upload.send(LARGE)
            assert reserved.acquire(timeout=60)
        unsent = server.send(TEXT, b"", {"Content-Length": str(len(LARGE))})
        assert assert_refused(unsent, 429, "no room")["code"] == "body_budget_full"
        assert_refused(server.send(TEXT, iter([LARGE])), 429, "no room")  # Its length is unstated.
        assert server.send(TEXT, SMALL)[0] == 200
    wait_for(lambda: server.send(TEXT, LARGE)[0] == 200)


def test_every_body_gives_its_room_back_before_its_answer(folder, monkeypatch):
    monkeypatch.setattr(limits, "BODY_BUDGET_BYTES", len(LARGE))
    endless = json.dumps(ENDLESS | {"stream": True}).ljust(len(LARGE))
    with serving(folder) as server, closing(server.connect()) as connection:
        connection.request("POST", TEXT, endless)
        with connection.getresponse() as running:
            assert running.status == 200
            for body, status in [(LARGE, 200), (LARGE[:-1] + b"x", 400), (iter([LARGE]), 200)]:
                assert server.send(TEXT, body)[0] == status
            assert server.send(TEXT, LARGE)[0] == 200


def test_large_bodies_are_parsed_one_at_a_time_and_small_ones_pass_them(server, monkeypatch):
    entered, release = threading.Semaphore(0), threading.Event()

    def slowly(data):
        if len(data) == len(LARGE):
            entered.release()
            release.wait(30)
        return bodies.parse_json(data)

    monkeypatch.setattr("braze.server.workers.parse_json", slowly)
    with ExitStack() as stack:
        stack.callback(release.set)
        connections = [stack.enter_context(server.announcing(len(LARGE))) for _ in range(8)]
        for connection in connections:
            connection.send(LARGE)
        assert entered.acquire(timeout=30)
        assert server.send(TEXT, SMALL)[0] == server.send("/health")[0] == 200
        assert not entered.acquire(blocking=False)
        release.set()
        assert [connection.getresponse().status for connection in connections] == [200] * 8


@pytest.mark.parametrize("item", [[], {}, "", "\\", '"[{\\"'])
def test_objects_are_counted_before_parsing_but_not_inside_strings(server, monkeypatch, item):
    monkeypatch.setattr(limits, "MAX_BODY_OBJECTS", 20)
    fits, too_many = (SMALL | {"metadata": [item] * count} for count in (14, 15))  # and 6 more
    assert server.send(TEXT, fits)[0] == 200
    assert_refused(server.send(TEXT, too_many), 413, "20 strings, arrays and objects")


def test_no_prompt_is_tokenised_after_one_that_is_too_long(server, monkeypatch):
    seen, prepare = [], server.llm.prepare_prompt
    monkeypatch.setattr(
        server.llm, "prepare_prompt", lambda p, **_: (seen.append(p), prepare(p))[1]
    )
    body = {"prompt": ["a" * 100, "b"], "max_tokens": 99_990}
    assert_refused(server.send(TEXT, body), 400, "^prompt 0: .*exceed the context")
    assert seen == ["a" * 100]


@pytest.mark.parametrize("stream", [True, False])
def test_others_are_served_while_an_answer_is_rendered(server, monkeypatch, stream):
    entered, release, name = threading.Event(), threading.Event(), chat.token_name

    def slowly(candidate):
        entered.set()
        assert release.wait(30)
        return name(candidate)

    monkeypatch.setattr(chat, "token_name", slowly)
    with ThreadPoolExecutor(1) as client:
        answer = client.submit(server.send, CHAT, WORDY | {"max_tokens": 2, "stream": stream})
        try:
            assert entered.wait(30)
            assert server.send(TEXT, SMALL)[0] == server.send("/health")[0] == 200
        finally:
            release.set()
        assert answer.result()[0] == 200


def test_a_large_answer_is_rendered_only_as_fast_as_it_is_read(server, offline, monkeypatch):
    rendered, name = [], chat.token_name
    monkeypatch.setattr(chat, "token_name", lambda each: (rendered.append(1), name(each))[1])
    with closing(server.connect()) as connection:
        connection.request("POST", CHAT, json.dumps(WORDY | {"n": 16, "max_tokens": 100}))
        response = connection.getresponse()
        before_reading = len(rendered)
        choices = json.load(response)["choices"]
    assert before_reading < len(rendered) / 2

    params = SamplingParams(n=16, max_tokens=100, seed=0, logprobs=0, ignore_eos=True)
    for choice, output in zip(choices, offline.chat(HELLO, params)[0].outputs, strict=True):
        assert choice["message"]["content"] == output.text
        total = sum(each["logprob"] for each in choice["logprobs"]["content"])
        assert total == pytest.approx(output.cumulative_logprob)


@pytest.mark.parametrize("stream", [True, False])
def test_past_the_budget_for_answers_only_the_largest_fails(server, monkeypatch, stream):
    monkeypatch.setattr(limits, "ANSWER_BUDGET_TOKENS", 100)
    monkeypatch.setattr(limits, "SMALL_ANSWER_TOKENS", 200)
    with ThreadPoolExecutor(1) as client:
        small = client.submit(server.complete, "a", max_tokens=200)
        with pytest.raises(openai.APIError, match="answers may hold 100 tokens") as failure:
            list(server.complete(**ENDLESS, n=4, stream=stream))
        assert failure.value.code == "answer_budget_full"
        assert small.result().usage.completion_tokens == 200
    wait_for(lambda: not server.sequences())


def test_a_grammar_that_finds_no_room_is_refused(server, monkeypatch):
    monkeypatch.setattr("braze.llm.sampling.grammar._SHARED_BYTES", 0)
    shaped = SMALL | {"structured_outputs": {"regex": "no room for this"}}
    assert assert_refused(server.send(TEXT, shaped), 429, "room")["code"] == "grammar_budget_full"
    assert server.send(TEXT, SMALL)[0] == 200
