"""A server that is still loading its model, and one that is told to stop."""

import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import pytest

from braze.server import listener
from tests.server.serving import (
    ENDLESS,
    MESSAGES,
    NAME,
    TEXT,
    Server,
    assert_refused,
    listening,
    serving_model,
    wait_for,
)


def is_closed(server):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", server.port)) != 0


def test_while_the_model_loads_there_is_only_the_page(offline):
    key = {"x-api-key": "key"}
    with listening(keys=["key"]) as server:
        for path, body in [("/health", None), ("/v1/models", None), (TEXT, {"prompt": "a"})]:
            error = assert_refused(server.send(path, body, key), 503, "still loading")
            assert error["code"] == "model_loading"
        assert json.loads(server.send(MESSAGES, {}, key)[1])["type"] == "error"
        with pytest.raises(openai.InternalServerError) as refusal:
            server.complete("a")
        assert refusal.value.response.headers["Retry-After"]
        assert [server.send(path)[0] for path in ("/", "/v1/models")] == [200, 401]

        server.app.serve_model(offline, NAME, max_requests=1)
        with closing(server.connect()) as connection:
            connection.request("HEAD", "/health")
            assert connection.getresponse().status == server.send("/health")[0] == 200
        assert server.complete("a", max_tokens=1).choices


def test_at_the_deadline_every_kind_of_request_ends(offline, monkeypatch, caplog):
    monkeypatch.setattr(listener, "_ABORT_SECONDS", 0.5)
    monkeypatch.setattr(listener, "_LAST_STEP_SECONDS", 30)
    with serving_model(offline) as server, ThreadPoolExecutor() as clients:
        streaming = clients.submit(list, server.complete(**ENDLESS, stream=True))
        waiting = clients.submit(server.send, TEXT, ENDLESS)
        wait_for(lambda: server.sequences() == 2)
        with server.announcing(100):  # Its body never comes.
            assert server.listener.stop(0)
        with pytest.raises(openai.APIError, match="server stopped"):
            streaming.result()
        assert assert_refused(waiting.result(), 503, "server stopped")["code"] == "shutting_down"
    assert "open requests (3) are cut off" in caplog.text
    assert caplog.text.count("outcome=failed") == 2


@pytest.mark.parametrize("number", listener._STOP_SIGNALS)
def test_a_second_signal_ends_the_process_at_once(offline, monkeypatch, number):
    class ExitError(Exception):
        pass

    def leave(status):
        raise ExitError(status)

    def signal_twice():
        wait_for(lambda: signal.getsignal(number) != before)
        signal.raise_signal(number)
        wait_for(lambda: is_closed(server))
        signal.raise_signal(number)

    monkeypatch.setattr(os, "_exit", leave)
    before = signal.getsignal(number)
    with serving_model(offline) as server, ThreadPoolExecutor() as other, server.announcing(100):
        other.submit(signal_twice)
        with pytest.raises(ExitError, match=str(128 + number)):
            server.listener.serve_until_signal(30)
    assert signal.getsignal(number) == before


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_the_command_from_its_start_to_sigterm(folder):
    options = ["--port", "0", "--quantization", "none", "--served-model-name", NAME]
    command = [sys.executable, "-m", "braze", "serve", folder, *options, "--shutdown-timeout=60"]
    environment = os.environ | {"BRAZE_API_KEY": "one, Two\n", "BRAZE_COMPUTE_UNITS": "1"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            assert f"INFO Loading {NAME}" in process.stderr.readline()
            address, _, port = process.stderr.readline().rpartition(":")
            assert address == "Serving on http://127.0.0.1"
            server = Server(int(port))
            assert server.send("/v1/models")[0] == 401
            assert "WARNING GET /v1/models 401" in process.stderr.readline()
            assert server.send("/v1/models", headers={"Authorization": "Bearer one"})[0] == 200
            assert "INFO GET /v1/models 200" in process.stderr.readline()
            body = json.dumps(ENDLESS | {"max_tokens": 50, "n": 4}).encode()
            with server.announcing(len(body), {"Authorization": "Bearer Two"}) as connection:
                process.send_signal(signal.SIGTERM)
                assert "Open requests (1) get up to 60 s" in process.stderr.readline()
                wait_for(lambda: is_closed(server))
                connection.send(body)
                assert json.load(connection.getresponse())["usage"]["completion_tokens"] == 200
            assert process.wait(30) == 0
            answered, stopped = process.stderr
            assert "output_tokens=200" in answered
            assert stopped.endswith("INFO Stopped\n")
        finally:
            process.kill()
