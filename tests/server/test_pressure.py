"""Many clients, clients that leave, and a server that stops or fails."""

import gc
import json
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import openai
import pytest

from braze import SamplingParams
from braze.llm.runner import Runner
from braze.llm.sequence import Sequence
from braze.server.completions import Service
from braze.server.job import Job
from tests.llm.checkpoints import random_tokens
from tests.server.serving import NAME, Server, serving, wait_for

ENDLESS = {"prompt": "a", "max_tokens": 99_000, "ignore_eos": True}


def test_64_clients_on_a_short_cache_get_the_answers_that_they_get_alone(folder, offline):
    prompts = [random_tokens(40, seed % 3) + random_tokens(seed, seed) for seed in range(64)]
    together = threading.Barrier(len(prompts))

    def ask(seed):
        together.wait()
        options = {"max_tokens": 70, "seed": seed, "logprobs": 0}
        reply = server.complete(prompts[seed], **options, stream=seed % 2 == 0)
        choices = [chunk.choices[0] for chunk in reply] if seed % 2 == 0 else reply.choices
        scores = [score for choice in choices for score in choice.logprobs.token_logprobs]
        return "".join(choice.text for choice in choices), sum(scores)

    with serving(folder, kv_cache_tokens=512) as server, ThreadPoolExecutor(64) as clients:
        answers = list(clients.map(ask, range(64)))
        assert server.metric("preemptions_total") > 0
        assert server.metric("kv_cache_usage_ratio") == 0
    for seed, answer in enumerate(answers):
        params = SamplingParams(max_tokens=70, seed=seed, ignore_eos=True, logprobs=0)
        alone = offline.generate({"prompt_token_ids": prompts[seed]}, params)[0].outputs[0]
        assert answer == (alone.text, alone.cumulative_logprob)


def test_a_burst_starts_in_one_step(server, monkeypatch):
    together, batches = threading.Barrier(2), []
    prepare, sample = Service._prepare, Runner.sample

    def prepare_one_late(service, body):
        time.sleep(0.1 * together.wait())
        return prepare(service, body)

    def counted(runner, chunks):
        batches.append(len(chunks))
        return sample(runner, chunks)

    monkeypatch.setattr("braze.server.driver._GATHER_SECONDS", 30)
    monkeypatch.setattr(Service, "_prepare", prepare_one_late)
    monkeypatch.setattr(Runner, "sample", counted)
    with ThreadPoolExecutor(2) as clients:
        list(clients.map(lambda prompt: server.complete(prompt, max_tokens=1), "ab"))
    assert batches == [2]


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_disconnects_frees_its_pages(server, stream):
    aborted = server.metric("completions_total", finish_reason="abort")
    with closing(server.connect()) as connection:
        connection.request(
            "POST", "/v1/completions", json.dumps(ENDLESS | {"stream": stream, "n": 2})
        )
        wait_for(lambda: server.metric("sequences_running") == 2)
        assert server.metric("kv_cache_usage_ratio") > 0
    wait_for(lambda: server.metric("completions_total", finish_reason="abort") == aborted + 2)
    wait_for(lambda: not server.sequences())
    assert server.metric("kv_cache_usage_ratio") == 0


def test_a_client_that_leaves_the_back_of_the_queue_is_forgotten_at_once(server):
    running = [server.complete(**ENDLESS, n=16, stream=True) for _ in range(4)]
    with server.complete(**ENDLESS, stream=True):
        wait_for(lambda: server.metric("sequences_waiting") == 1)
    wait_for(lambda: server.sequences() == 64)
    for stream in running:
        stream.close()
    wait_for(lambda: not server.sequences())


def test_nothing_of_a_request_outlives_it(server):
    def alive():
        gc.collect()
        return sum(type(each) in (Job, Sequence) for each in gc.get_objects())

    before = alive()
    for number in range(50):
        server.complete(random_tokens(40, number), max_tokens=2)
        server.complete(**ENDLESS, stream=True).close()
    wait_for(lambda: not server.sequences())
    assert alive() <= before + 4  # Local variables may still name the last.


def test_when_the_engine_dies_health_says_so_and_requests_fail(folder, monkeypatch):
    def fail(*_):
        raise MemoryError("on purpose")

    with serving(folder) as server, ThreadPoolExecutor() as clients:
        stream = server.complete(**ENDLESS, stream=True)
        waiting = clients.submit(server.complete, **ENDLESS)
        wait_for(lambda: server.sequences() == 2)
        monkeypatch.setattr(Runner, "sample", fail)
        with pytest.raises(openai.APIError, match=r"engine failed.*on purpose"):
            list(stream)
        with pytest.raises(openai.InternalServerError, match="on purpose"):
            waiting.result()
        status, text = server.send("/health")
        assert (status, json.loads(text)["error"]["code"]) == (503, "engine_failed")
        assert server.send("/v1/completions", {"prompt": "a"})[0] == 503


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_the_command_binds_to_loopback_and_sigterm_lets_requests_finish(folder):
    options = ["--port", "0", "--quantization", "none", "--served-model-name", NAME]
    command = [sys.executable, "-m", "braze", "serve", folder, *options, "--api-key", "sesame"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            address, _, port = process.stderr.readline().rpartition(":")
            assert address == "Serving on http://127.0.0.1"
            server = Server(int(port), api_key="sesame")
            assert server.send("/v1/models")[0] == 401
            usage = {"stream_options": {"include_usage": True}}
            stream = server.complete("a", max_tokens=1500, n=4, stream=True, **usage)
            next(stream)
            assert server.sequences() == 4
            process.send_signal(signal.SIGTERM)
            assert list(stream)[-1].usage.completion_tokens == 4 * 1500
            assert (process.wait(30), process.stderr.read()) == (0, "")
        finally:
            process.kill()


def test_a_client_that_stops_reading_loses_its_place_and_its_connection(folder, monkeypatch):
    monkeypatch.setattr("braze.server.limits.MAX_SEND_SECONDS", 0.05)
    body = json.dumps(ENDLESS | {"stream": True, "n": 4, "logprobs": 20})
    # The client stays, so the server can stop only if it has dropped the connection.
    with ExitStack() as outliving, serving(folder) as server:
        connection = outliving.enter_context(closing(server.connect()))
        connection.request("POST", "/v1/completions", body)
        wait_for(lambda: server.metric("completions_total", finish_reason="abort") == 4)
        wait_for(lambda: not server.sequences())
