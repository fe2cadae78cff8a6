"""`braze chat` on piped input: with a model of its own, and with a server's."""

import itertools
import re
import signal
import socket
import threading
from contextlib import nullcontext
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from braze.cli import talk
from braze.cli.history import PrivateHistory
from braze.cli.talk import Answer, Piece, figures, shown
from braze.errors import BrazeWarning
from braze.llm.frontend import Frontend
from tests.llm.checkpoints import edit_json, write_checkpoint
from tests.server.scripted import Script, write_agent_checkpoint
from tests.server.serving import serving


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    with serving(write_agent_checkpoint(tmp_path_factory.mktemp("m")), max_model_len=200) as server:
        yield server


@pytest.fixture
def script(small, monkeypatch):
    script = Script(small.llm, monkeypatch)
    script.say(*["Yes"] * 20)
    return script


@pytest.fixture(params=["local", "remote"])
def chat(request, run, small, monkeypatch):
    monkeypatch.setattr("braze.LLM", lambda *_, **__: nullcontext(small.llm))
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:invalid")  # It is not for this machine.
    model = {"local": "model", "remote": f"{small.url}/v1/"}[request.param]
    return lambda lines, *options: run("chat", model, *options, stdin="\n".join(lines))


def prompt(*questions, system=None):
    turns = "Yes</s>".join(f"[user]{each}</s>[assistant]" for each in questions)
    return f"[system]{system}</s>{turns}" if system else turns


def test_commands(chat, script):
    lines = ["a", "/system", "/system Be  terse", "b", "/clear", "/usr", "/system -", "/clear it"]
    code, out, err = chat([*lines, "/help", "/exit", "never"], "--system", "Be kind")
    assert (code, out) == (0, "Yes\n" * 4)
    assert script.prompts == [
        prompt("a", system="Be kind"),
        prompt("a", "b", system="Be  terse"),
        prompt("/usr", system="Be  terse"),
        prompt("/usr", "/clear it"),
    ]
    assert "Be kind\n" in err
    assert all(f"\n{each} " in err for each in ("/system", "/clear", "/exit", "/help"))


def test_the_oldest_turns_go_when_the_context_fills(chat, script):
    """A turn takes 32 tokens, and 20 of the 200 are kept for the answer."""
    asked = [letter * 10 for letter in "abcdefgh"]
    lines = [*asked[:7], "x" * 300, asked[7], "y" * 165]
    code, _, err = chat(lines, "--system", "S", "--max-tokens", 20)
    kept = [asked[:end] for end in range(1, 6)] + [asked[2:6], asked[2:7], asked[4:8], ["y" * 165]]
    assert (code, script.prompts) == (0, [prompt(*each, system="S") for each in kept])
    assert re.findall(r"the oldest (\d) turns are forgotten", err) == ["2", "2", "4"]
    assert err.count("is too long: the context holds 200 tokens") == 1


@pytest.mark.parametrize(
    ("options", "limit"), [(["--max-tokens", 5], "--max-tokens"), ([], "the context's end")]
)
def test_an_answer_says_what_cut_it_off(chat, small, monkeypatch, options, limit):
    Script(small.llm, monkeypatch).say("z" * 300)
    _, out, err = chat(["Hi"], *options)
    assert out == "z" * (5 if options else 180) + "\n"
    assert err.endswith(f"cut off by {limit}\n")


def test_speed_leaves_out_cached_tokens(chat, script, monkeypatch, request):
    monkeypatch.setattr(
        talk, "time", type("Clock", (), {"perf_counter": itertools.count().__next__})
    )
    _, _, err = chat([request.node.name[-7:].ljust(50, "."), "b"])
    assert "prompt: 91 tokens (64 cached), 27.0 tokens/s | answer: 4 tokens, 3.0 tokens/s" in err


def test_the_temperature_is_the_users_or_the_models_or_the_usual(chat, small, monkeypatch):
    used, new_request = [], Frontend.new_request

    def record(llm, prompt, params, *rest, **more):
        used.append(params.temperature)
        return new_request(llm, prompt, params, *rest, **more)

    monkeypatch.setattr(Frontend, "new_request", record)
    monkeypatch.delitem(vars(small.llm), "new_request", raising=False)
    chat(["Hi"], "--max-tokens", 1)
    monkeypatch.setitem(small.llm.sampling_defaults, "temperature", 0.3)
    chat(["Hi"], "--max-tokens", 1)
    chat(["Hi"], "--max-tokens", 1, "--temperature", 0)
    assert used == [0.7, 0.3, 0]


def test_ctrl_c_keeps_what_was_said_and_the_cache(run, small, script, monkeypatch):
    def interrupting(**options):
        if next(steps) == 2:
            signal.raise_signal(signal.SIGINT)
        advance(**options)

    steps, advance = itertools.count(), small.llm.engine._advance
    monkeypatch.setattr(small.llm.engine, "_advance", interrupting)
    monkeypatch.setattr("braze.LLM", lambda *_, **__: nullcontext(small.llm))
    code, out, err = run("chat", "model", stdin=f"{'i' * 14}\nb")
    said = out.splitlines()[0]
    assert (code, said) in [(0, "Y"), (0, "Ye")]
    assert script.prompts[1] == f"{prompt('i' * 14)}{said}</s>{prompt('b')}"
    assert "(32 cached)" in err
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_generate_shows_escapes_at_a_terminal_and_pipes_them_as_they_are(run, small, monkeypatch):
    Script(small.llm, monkeypatch).say(*["a\x1b[2J\r\n\tb"] * 2)
    monkeypatch.setattr("braze.LLM", lambda *_, **__: nullcontext(small.llm))
    assert run("generate", "model", "Hi")[1] == "a\x1b[2J\r\n\tb\n"
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    assert run("generate", "model", "Hi")[1] == "a␛[2J\n\tb\n"


def test_reasoning_stands_between_tags_where_it_cannot_be_dimmed():
    pieces = [Piece(text, is_reasoning=text in "ab") for text in "abcd"]
    assert "".join(shown(pieces, dims=False)) == "<think>\nab\n</think>\n\ncd"
    assert "".join(shown(pieces[:1], dims=False)) == "<think>\na\n</think>"
    assert "".join(shown(pieces, dims=True)) == "\x1b[2ma\x1b[22m\x1b[2mb\x1b[22m\n\ncd"


def test_an_answer_with_no_text_has_no_speed():
    answer = Answer(prompt_tokens=9, tokens=1)
    assert figures(answer, 0, 2, None) == "prompt: 9 tokens | answer: 1 tokens"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "API key is missing or wrong; give --api-key or BRAZE_API_KEY"),
        (["--api-key", "wrong"], "API key is missing or wrong"),
        (["--api-key", "sesame", "--model-name", "x"], "has no model 'x'; it has org/tiny"),
        (["--quantization", "int4"], "--quantization is for braze serve"),
        (["--lora", "x"], "name one with --model-name"),
    ],
)
def test_what_a_server_cannot_do_is_told_at_once(run, agent, options, message):
    assert message in run("chat", agent.url, *options)[0]


def test_a_model_that_cannot_chat_says_so_before_any_message(run, tmp_path):
    edit_json(write_checkpoint(tmp_path) / "tokenizer_config.json", chat_template=None)
    assert "no chat template" in run("chat", tmp_path, "--quantization", "none")[0]


def test_addresses_that_lead_nowhere(run):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        assert f"no answer from {url}" in run("chat", url)[0]
        assert f"no answer from {url}" in run("chat", url.removeprefix("http://"))[0]
        assert "only braze chat takes a URL" in run("generate", url, "Hi")[0]
    for url in "http://", "http://127.0.0.1:port", "http://me:pw@127.0.0.1":
        assert "URL" in run("chat", url)[0]
    assert "are for the URL of a server" in run("chat", "absent/", "--api-key", "k")[0]


LOADING = 503, '{"error": {"message": "wait", "code": "model_loading"}}'
LISTING = 200, '{"data": [{"id": "m"}]}'
SIZED = 200, '{"data": [{"id": "m", "max_model_len": 9}]}'
CHUNK = 'data: {"choices": [{"delta": {"content": "Ye"}}]}\n\n'


@pytest.mark.parametrize(
    ("replies", "out", "message"),
    [
        (
            [LOADING, LOADING, (200, "{}"), LISTING, (200, f": ping\n\n{CHUNK}data: [DONE]\n\n")],
            "Ye\n",
            "Waiting for",
        ),
        ([SIZED, (404, ""), (200, f"{CHUNK}data: [DONE]")], "Ye\n", "does not count tokens"),
        ([LISTING, (200, CHUNK)], "Ye\n", "closed the connection before"),
        ([LISTING, (200, 'data: {"error": {"message": "a\\u001b"}}\n')], "", "failed: a␛"),
        ([LISTING, (502, "<html>")], "", "answered with the status 502"),
        ([(200, "<html>")], "", "does not answer as OpenAI's API does"),
    ],
)
def test_a_server_that_is_loading_or_fails(run, monkeypatch, replies, out, message):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, body = next(remaining)
            self.send_response_only(status)
            self.end_headers()
            self.wfile.write(body.encode())

        do_POST = do_GET  # noqa: N815

    remaining = iter(replies)
    monkeypatch.setattr("braze.cli.remote_model._POLL_SECONDS", 0)
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            code, shown, err = run("chat", f"http://127.0.0.1:{server.server_port}", stdin="Hi")
        finally:
            server.shutdown()
    assert shown == out
    assert message in f"{code}{err}"


def test_a_history_that_cannot_be_stored_is_kept_for_this_chat(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr("braze.cli.history.user_data_path", lambda *_, **__: tmp_path / "file")
    history = PrivateHistory()
    with pytest.warns(BrazeWarning, match="history cannot be stored"):
        history.append_string("Hi")
    assert history.get_strings() == ["Hi"]
