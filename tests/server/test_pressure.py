"""Many clients, clients that leave, and an engine that fails."""

import gc
import json
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import openai
import pytest

from braze import SamplingParams
from braze.errors import NumericalError
from braze.llm import Sequence
from braze.server.job import Job
from tests.llm.checkpoints import random_tokens
from tests.server.serving import ENDLESS, TEXT, serving, wait_for


def test_64_clients_on_a_short_cache_get_their_answers_as_if_alone(folder, offline, monkeypatch):
    prompts = [random_tokens(40, seed % 3) + random_tokens(seed, seed) for seed in range(64)]
    all_queued = threading.Event()

    def step_once_all_are_queued():
        if server.llm.engine.queued == len(prompts):
            all_queued.set()
        if all_queued.wait(0.001):
            step()

    def ask(seed):
        options = {"max_tokens": 70, "seed": seed, "logprobs": 0}
        reply = server.complete(prompts[seed], **options, stream=seed % 2 == 0)
        choices = [chunk.choices[0] for chunk in reply] if seed % 2 == 0 else reply.choices
        scores = [score for choice in choices for score in choice.logprobs.token_logprobs]
        return "".join(choice.text for choice in choices), sum(scores)

    with serving(folder, kv_cache_tokens=512) as server, ThreadPoolExecutor(64) as clients:
        step = server.llm.engine.step
        monkeypatch.setattr(server.llm.engine, "step", step_once_all_are_queued)
        answers = list(clients.map(ask, range(64)))
        assert server.metric("preemptions_total") > 0
        assert server.metric("kv_cache_usage_ratio") == 0
    for seed, answer in enumerate(answers):
        params = SamplingParams(max_tokens=70, seed=seed, ignore_eos=True, logprobs=0)
        alone = offline.generate({"prompt_token_ids": prompts[seed]}, params)[0].outputs[0]
        assert answer == (alone.text, alone.cumulative_logprob)


def test_a_burst_starts_in_one_step_and_each_request_is_added_whole(folder, monkeypatch):
    together, is_gathering, calls = threading.Barrier(2), threading.Event(), []

    def prepare_one_late(prompt, **_):
        if prompt == "a" and together.wait(30):
            assert is_gathering.wait(30)
        return prepare(prompt)

    def sleep(seconds):
        is_gathering.set()
        time.sleep(seconds)

    stopped_clock = types.SimpleNamespace(monotonic=lambda: 0, sleep=sleep)
    monkeypatch.setattr("braze.server.driver.time", stopped_clock)
    with serving(folder) as server, ThreadPoolExecutor(2) as clients:
        engine = server.llm.engine
        prepare, add, step = server.llm.prepare_prompt, engine.add, engine.step
        monkeypatch.setattr(server.llm, "prepare_prompt", prepare_one_late)
        monkeypatch.setattr(engine, "add", lambda each: (calls.append(len(each)), add(each)))
        monkeypatch.setattr(engine, "step", lambda: (calls.append("step"), step()))
        list(clients.map(lambda _: server.complete(["a", "b"], n=3, max_tokens=1), range(2)))
    assert calls[:3] == [6, 6, "step"]


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_disconnects_frees_its_pages(server, stream):
    aborted = server.aborted()
    with closing(server.connect()) as connection:
        connection.request("POST", TEXT, json.dumps(ENDLESS | {"stream": stream, "n": 2}))
        wait_for(lambda: server.metric("sequences_running") == 2)
        assert server.metric("kv_cache_usage_ratio") > 0
    wait_for(lambda: server.aborted() == aborted + 2)
    wait_for(lambda: not server.sequences())
    assert server.metric("kv_cache_usage_ratio") == 0


def test_behind_endless_requests_one_is_answered_and_one_that_leaves_is_forgotten(folder):
    with serving(folder) as server, ExitStack() as streams:
        for _ in range(4):
            streams.enter_context(server.complete(**ENDLESS, n=16, stream=True))
        with server.complete(**ENDLESS, stream=True):
            wait_for(lambda: server.sequences() == 65)
        wait_for(lambda: server.sequences() == 64)
        assert server.complete("b", max_tokens=1).choices
        assert server.sequences() == 64
        streams.close()
        wait_for(lambda: not server.sequences())


def test_nothing_of_a_request_outlives_it(folder):
    def alive():
        gc.collect()
        return sum(issubclass(type(each), Job | Sequence) for each in gc.get_objects())

    with serving(folder) as server:
        before = alive()
        for number in range(10):
            server.complete(random_tokens(40, number), max_tokens=2)
            server.complete(**ENDLESS, stream=True).close()
        wait_for(lambda: server.aborted() == 10)
        wait_for(lambda: alive() <= before + 4)  # Local variables may still name the last.


@pytest.mark.parametrize("stream", [True, False])
def test_a_sequence_that_fails_takes_only_its_request_with_it(folder, monkeypatch, stream):
    added = []

    def step_and_fail_one():
        step()
        for sequence in added[2:3]:
            if sequence.generated >= 3 and not sequence.finish_reason:
                engine.cancel([sequence])
                sequence.finish_reason, sequence.error = "error", NumericalError("on purpose")

    with serving(folder) as server:
        engine = server.llm.engine
        add, step = engine.add, engine.step
        monkeypatch.setattr(engine, "add", lambda each: (added.extend(each), add(each)))
        monkeypatch.setattr(engine, "step", step_and_fail_one)
        with server.complete(**ENDLESS, stream=True):
            with pytest.raises(openai.APIError, match="on purpose") as failure:
                list(server.complete(**ENDLESS, n=3, stream=stream))
            assert failure.value.code == "numerical_error"
            assert stream or failure.value.status_code == 500
            assert [each.finish_reason for each in added] == [None, "abort", "error", "abort"]
            wait_for(lambda: server.sequences() == 1)
            assert server.send("/health")[0] == 200
            assert server.complete("a").choices


def test_when_the_engine_dies_health_says_so_and_requests_fail(folder, monkeypatch):
    def fail(*_):
        raise MemoryError("on purpose")

    with serving(folder) as server, ThreadPoolExecutor() as clients:
        stream = server.complete(**ENDLESS, stream=True)
        waiting = clients.submit(server.complete, **ENDLESS)
        wait_for(lambda: server.sequences() == 2)
        monkeypatch.setattr(server.llm.engine, "step", fail)
        with pytest.raises(openai.APIError, match=r"engine failed.*on purpose"):
            list(stream)
        with pytest.raises(openai.InternalServerError, match="on purpose"):
            waiting.result()
        status, text = server.send("/health")
        assert (status, json.loads(text)["error"]["code"]) == (503, "engine_failed")
        assert server.send(TEXT, {"prompt": "a"})[0] == 503


def test_a_client_that_stops_reading_loses_its_place_and_its_connection(folder, monkeypatch):
    monkeypatch.setattr("braze.server.limits.MAX_SEND_SECONDS", 0.05)
    body = json.dumps(ENDLESS | {"stream": True, "n": 4, "logprobs": 20})
    # The client stays, so the server can stop only if it has dropped the connection.
    with ExitStack() as outliving, serving(folder) as server:
        connection = outliving.enter_context(closing(server.connect()))
        connection.request("POST", TEXT, body)
        wait_for(lambda: server.aborted() == 4)
        wait_for(lambda: not server.sequences())
