"""The line that each request leaves in the log, and how the log is written."""

import json
import logging
import os
import re
from contextlib import closing
from pathlib import Path

import openai
import pytest

from braze.server import logs
from tests.server.serving import CHAT, ENDLESS, MESSAGES, NAME, RESPONSES, TEXT, listening, wait_for

SECRET = "hunter2"
SAID = [{"role": "user", "content": f"My password is {SECRET}. " * 4}]
KEY = {"x-api-key": "second"}


@pytest.fixture
def logged(guarded, caplog):
    """Gives the one line since the last call: its level, its first three words and its fields."""

    def take():
        wait_for(lambda: caplog.records and not guarded.app.open_requests)
        [record] = caplog.records
        caplog.clear()
        assert SECRET not in record.message
        assert "second" not in record.message
        line, _, take.trace = record.message.partition("\n")
        words = line.split(" ")
        return record.levelname, " ".join(words[:3]), dict(word.split("=") for word in words[3:])

    wait_for(lambda: not guarded.app.open_requests)
    caplog.set_level(logging.DEBUG, "braze.server")
    return take


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"messages": SAID, "max_tokens": 3}),
        (TEXT, {"prompt": SECRET, "max_tokens": 3}),
        (RESPONSES, {"input": SAID, "max_output_tokens": 3}),
        (MESSAGES, {"messages": SAID, "max_tokens": 3}),
    ],
)
def test_an_answer_is_logged_under_the_id_that_its_client_sees(guarded, logged, path, body):
    with closing(guarded.connect()) as connection:
        connection.request("POST", path, json.dumps(body | {"ignore_eos": True}), KEY)
        response = connection.getresponse()
        reply = json.load(response)
    level, head, fields = logged()
    assert (level, head) == ("INFO", f"POST {path} 200")
    assert fields["id"] == response.getheader("X-Request-Id") == reply["id"][-32:]
    expected = {"outcome": "ok", "finish": "length", "output_tokens": "3", "key": "2"}
    assert fields.items() >= (expected | {"model": NAME, "client": "127.0.0.1"}).items()
    assert 0 <= int(fields["first_token_ms"]) <= int(fields["total_ms"])


def test_the_counts_and_times_are_those_that_the_client_gets(guarded, logged):
    for _ in range(2):
        chunks = guarded.chat(
            SAID,
            max_tokens=2,
            extra_body={"ignore_eos": True},
            stream=True,
            stream_options={"include_usage": True},
        )
        last, fields = list(chunks)[-1], logged()[2]
        usage, timings = last.usage, last.timings
        assert 0 < timings["prompt_ms"] < int(fields["first_token_ms"]) + 1
        assert 0 < timings["predicted_ms"] < int(fields["total_ms"]) + 1 - timings["prompt_ms"]
        assert int(fields["prompt_tokens"]) == usage.prompt_tokens
        assert int(fields["cached_tokens"]) == usage.prompt_tokens_details.cached_tokens
    assert (fields["outcome"], fields["cached_tokens"] != "0") == ("ok", True)


@pytest.mark.parametrize(
    ("path", "body", "headers", "status", "error"),
    [
        (CHAT, {}, {"Authorization": f"Bearer {SECRET}"}, 401, "invalid_api_key"),
        (CHAT, {}, KEY | {"Host": f"{SECRET}.example.com"}, 403, "host_not_allowed"),
        (CHAT, {"messages": SAID, "model": SECRET}, KEY, 404, "model_not_found"),
        (CHAT, {f"My {SECRET}": 1}, KEY, 400, "unsupported_parameter"),
        (TEXT, {"prompt": [[SECRET]]}, KEY, 400, "invalid_request_error"),
        (f"/absent?key={SECRET}", {}, KEY, 404, "invalid_request_error"),
    ],
)
def test_a_refusal_is_logged_without_its_text(guarded, logged, path, body, headers, status, error):
    assert guarded.send(path, body, headers)[0] == status
    level, head, fields = logged()
    assert (level, head) == ("WARNING", f"POST {path.partition('?')[0]} {status}")
    assert (fields["outcome"], fields["error"]) == ("refused", error)


def test_a_refused_preflight_is_logged_as_one(guarded, logged):
    headers = {"Origin": "https://example.com", "Access-Control-Request-Method": "POST"}
    with closing(guarded.connect()) as connection:
        connection.request("OPTIONS", CHAT, headers=headers)
        connection.getresponse()
    level, head, fields = logged()
    assert (level, head, fields["outcome"]) == ("WARNING", f"OPTIONS {CHAT} 400", "refused")


@pytest.mark.parametrize(("stream", "status"), [(True, 200), (False, 499)])
def test_a_client_that_leaves_is_logged(guarded, logged, stream, status):
    with closing(guarded.connect()) as connection:
        connection.request("POST", TEXT, json.dumps(ENDLESS | {"stream": stream}), KEY)
        wait_for(lambda: guarded.llm.engine.stats().running)
    _, head, fields = logged()
    assert (head, fields["outcome"]) == (f"POST {TEXT} {status}", "disconnected")
    assert int(fields["prompt_tokens"]) > 0
    with guarded.announcing(100, KEY):
        pass
    assert logged()[2]["outcome"] == "disconnected"


def test_a_bug_is_logged_with_its_place_but_not_its_message(guarded, logged, monkeypatch):
    def broken_preparation(prompt, **_):
        raise KeyError(prompt)

    monkeypatch.setattr(guarded.llm, "prepare_prompt", broken_preparation)
    with pytest.raises(openai.InternalServerError) as failure:
        guarded.complete(SECRET)
    level, _, fields = logged()
    assert (level, fields["outcome"], fields["error"]) == ("ERROR", "failed", "KeyError")
    assert fields["id"] == failure.value.request_id
    assert "broken_preparation" in logged.trace


def test_a_client_can_forge_neither_a_line_nor_a_field(guarded, logged):
    forged = {"X-Request-Id": "a outcome=ok\x85", "X-Forwarded-For": "b outcome=ok"}
    guarded.send("/x%0A%1B[2J%20outcome=ok" + "y" * 5000, headers=forged)
    _, head, fields = logged()
    assert re.fullmatch(r"GET /x%0A%1B%5B2J%20outcome%3Doky{82} 401", head)
    assert fields["outcome"] == "refused"
    assert fields["client_request_id"] == "a%20outcome%3Dok%C2%85"


def test_probes_and_the_page_are_logged_only_for_debugging(guarded, logged):
    for path in ("/health", "/metrics", "/"):
        guarded.send(path)
        assert logged()[:2] == ("DEBUG", f"GET {path} 200")
    with listening() as loading:
        loading.send("/health")
        assert logged()[:2] == ("DEBUG", "GET /health 503")


def test_the_level_applies_and_no_message_starts_a_line(capfd):
    log = logging.getLogger("braze.server.anything")
    with logs.logging_to_stderr("warning"):
        log.info("not this")
        log.warning("one\n2030-01-01T00:00:00.000Z INFO two\r\x1b[2J")
    first, second = capfd.readouterr().err.splitlines()
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT[\d:.]{12}Z WARNING one", first)
    assert second == "  2030-01-01T00:00:00.000Z INFO two  [2J"


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_the_log_goes_on_after_a_full_disk(tmp_path, monkeypatch):
    log = logging.getLogger("braze.server")
    with Path("/dev/full").open("w") as stderr, (tmp_path / "log").open("w") as roomy:
        monkeypatch.setattr(logs, "_STDERR", stderr.fileno())
        monkeypatch.setattr(logs, "_FLUSH_SECONDS", 30)
        with logs.logging_to_stderr("info"):
            log.info("no room")
            logs.flush()
            os.dup2(roomy.fileno(), stderr.fileno())
            log.info("room")
    assert (tmp_path / "log").read_text().endswith("INFO room\n")


def test_an_unread_log_holds_nobody_up_and_counts_what_it_drops(monkeypatch):
    reading, writing = os.pipe()
    monkeypatch.setattr(logs, "_STDERR", writing)
    monkeypatch.setattr(logs, "_MAX_QUEUED_RECORDS", 10)
    monkeypatch.setattr(logs, "_FLUSH_SECONDS", 0)
    with logs.logging_to_stderr("info"):
        for _ in range(100):  # Far more than a pipe holds.
            logging.getLogger("braze.server").info("x" * 50_000)
    written = dropped = 0
    with os.fdopen(reading) as pipe, os.fdopen(writing, "w"):
        while written + dropped < 100:
            if notice := re.search(r"WARNING (\d+) lines", pipe.readline()):
                dropped += int(notice[1])
            else:
                written += 1
    assert (written + dropped, dropped > 0) == (100, True)
