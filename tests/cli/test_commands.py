import json
import os
import re
import socket
import subprocess
import sys

import pytest

from braze import LLM, SamplingParams
from braze.errors import BrazeWarning
from braze.llm.engine.request import Stream
from braze.llm.sources.hub import locate
from tests.llm.adapters import write_adapter
from tests.llm.checkpoints import REAL_MODEL, load_oracle, write_checkpoint

GREEDY = SamplingParams(max_tokens=8, temperature=0)
OPTIONS = ["--max-tokens", "8", "--temperature", "0", "--quantization", "none"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), max_position_embeddings=96)


@pytest.fixture(scope="module")
def llm(folder):
    return LLM(folder, quantization="none")


@pytest.fixture
def streamed(monkeypatch):
    """The prompt and the parameters of each answer."""
    calls, stream = [], LLM.stream

    def record(llm, *arguments, **options):
        calls.append(arguments)
        return stream(llm, *arguments, **options)

    monkeypatch.setattr(LLM, "stream", record)
    return calls


def user(text):
    return {"role": "user", "content": text}


def reply(llm, *messages):
    return llm.chat(messages, GREEDY)[0].outputs[0].text


def test_generate_puts_text_on_stdout_and_figures_on_stderr(run, folder, llm):
    code, out, err = run("generate", folder, "Hi", *OPTIONS)
    assert (code, out) == (0, reply(llm, user("Hi")) + "\n")
    assert re.search(r"answer: 8 tokens, [\d.]+ tokens/s \| cut off by --max-tokens", err)


def test_generate_raw_from_stdin(run, folder, llm):
    _, out, _ = run("generate", folder, "-", "--raw", *OPTIONS, stdin="Once upon")
    assert out == llm.generate("Once upon", GREEDY)[0].outputs[0].text + "\n"


@pytest.mark.parametrize(
    ("arguments", "piped", "prompt"),
    [
        (["Why?"], "  a\nb\n", "  a\nb\n\nWhy?"),
        (["Why?"], "\ufeffa\r\n", "a\n\nWhy?"),
        ([], "a\nb", "a\nb"),
        ([""], "a", "a"),
        (["Why?"], " \n", "Why?"),
        (["Why?"], None, "Why?"),
    ],
)
def test_piped_text_joins_the_prompt(run, folder, streamed, arguments, piped, prompt):
    assert run("generate", folder, *arguments, *OPTIONS, stdin=piped)[0] == 0
    assert [asked for asked, _ in streamed] == [[user(prompt)]]


@pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX terminal")
def test_generate_does_not_read_a_terminal_or_what_nohup_leaves(run, folder, streamed):
    keyboard, terminal = os.openpty()
    os.write(keyboard, b"typed ahead\n\x04")
    for descriptor in terminal, os.open(os.devnull, os.O_WRONLY):
        with os.fdopen(descriptor) as stdin:
            assert "the prompt is empty" in run("generate", folder, stdin=stdin)[0]
            run("generate", folder, "Hi", *OPTIONS, stdin=stdin)
    os.close(keyboard)
    assert [asked for asked, _ in streamed] == [[user("Hi")]] * 2


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, stdin is always awaited")
def test_a_pipe_that_was_merely_left_open_is_not_awaited(run, folder, streamed, monkeypatch):
    monkeypatch.setattr("braze.cli.stdin.WAIT_SECONDS", 0.01)
    reader, writer = os.pipe()
    with os.fdopen(reader) as stdin, os.fdopen(writer, "w"):
        with pytest.warns(BrazeWarning, match="stdin is open but silent"):
            run("generate", folder, "Hi", *OPTIONS, stdin=stdin)
    assert streamed[0][0] == [user("Hi")]


def test_a_slow_command_in_a_pipeline_is_awaited(run, folder, streamed, monkeypatch):
    monkeypatch.setattr("braze.cli.stdin.WAIT_SECONDS", 0.01)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as cat:

        def write_once_braze_says_that_it_waits(notice, file):
            assert "waiting for the end of stdin" in notice
            with cat.stdin:
                cat.stdin.write("late")

        monkeypatch.setattr(
            "braze.cli.stdin.print", write_once_braze_says_that_it_waits, raising=False
        )
        run("generate", folder, "Hi", *OPTIONS, stdin=cat.stdout)
    assert streamed[0][0] == [user("late\n\nHi")]


@pytest.mark.skipif(sys.platform == "win32", reason="needs /dev/zero")
def test_endless_input_is_refused_before_the_model_loads(run):
    with open("/dev/zero") as stdin:  # noqa: PTH123
        assert "more than 67,108,864 characters" in run("generate", "absent/", stdin=stdin)[0]


@pytest.mark.parametrize(
    ("command", "own", "options", "temperature"),
    [
        ("generate", {"top_k": 5}, [], 0),
        ("chat", {"top_k": 5}, [], 0.7),
        ("generate", {"top_k": 5, "temperature": 0.3}, [], 0.3),
        ("chat", {"top_k": 5, "temperature": 0}, [], 0),
        ("chat", {"top_k": 5, "temperature": 0.3}, ["--temperature", "0"], 0),
    ],
)
def test_the_models_own_temperature(run, tmp_path, streamed, command, own, options, temperature):
    (write_checkpoint(tmp_path) / "generation_config.json").write_text(json.dumps(own))
    run(command, tmp_path, "--max-tokens", 1, "--quantization", "none", *options, stdin="Hi")
    [(_, params)] = streamed
    assert (params.temperature, params.top_k) == (temperature, 5)


def test_chat_with_stdin_closed_ends(run, folder):
    assert run("chat", folder, *OPTIONS, stdin=None)[:2] == (0, "")


def test_chat_remembers_forgets_and_outlives_a_refused_turn(run, folder, llm):
    first = reply(llm, user("One"))
    second = reply(llm, user("One"), {"role": "assistant", "content": first}, user("Two"))
    lines = ["One", "", "too long " * 20, "Two", "/clear", "One"]
    code, out, err = run("chat", folder, *OPTIONS, stdin="\n".join(lines))
    assert (code, out) == (0, f"{first}\n{second}\n{first}\n")
    assert "context holds 96" in err


def test_ctrl_c_ends_generate_but_only_a_turn_of_chat(run, folder, llm, monkeypatch):
    interrupts, advance = [KeyboardInterrupt] * 2, Stream.deltas

    def interrupted(stream):
        if interrupts:
            raise interrupts.pop()
        return advance(stream)

    monkeypatch.setattr(Stream, "deltas", interrupted)
    assert run("generate", folder, "Hi", *OPTIONS)[0] == 130
    code, out, _ = run("chat", folder, *OPTIONS, stdin="One\nTwo\n")
    assert (code, out) == (0, f"\n{reply(llm, user('Two'))}\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([""], "the prompt is empty"),
        (["Hi", "--temperature", "-1"], "temperature must be"),
        (["Hi", "--quantization", "int3"], "int8, int4, none"),
    ],
)
def test_an_error_is_one_message(run, folder, arguments, message):
    code, out, _ = run("generate", folder, *arguments)
    assert re.fullmatch(f"braze: error: .*{message}.*", code)
    assert not out


def test_info_says_where_each_setting_came_from(run, monkeypatch):
    monkeypatch.setenv("VLLM_BR_QUANT_METHOD", "int4")
    facts = json.loads(run("info", "--json")[1])
    [setting] = [each for each in facts["settings"] if each["name"] == "quantization"]
    assert (setting["value"], setting["source"]) == ("int4", "VLLM_BR_QUANT_METHOD")
    assert facts["devices"][0]["name"] == "cpu"
    assert "reference" in facts["backends"]
    assert re.search(r"BRAZE_QUANTIZATION +int4 +VLLM_BR_QUANT_METHOD", run("info")[1])


def test_bench_shows_speeds_limits_and_kernels(run, folder, monkeypatch):
    monkeypatch.setenv("BRAZE_DEVICE", "cpu")
    code, out, _ = run("bench", folder)
    assert code == 0
    assert re.search(r"Prefill, 95 tokens +[\d.]+ +[\d.]+ GOP/s +[\d.]+ GOP/s +\d+%", out)
    assert re.search(r"Decode, 95 tokens +[\d.]+ +[\d.]+ GB/s +[\d.]+ GB/s +\d+%", out)
    assert re.search(r"attention\S* +[\d.]+ +[\d.]+% +[\d.]+ +[\d.]+%", out, re.IGNORECASE)


def run_without(module, *arguments, **environment):
    """Run a command in a new process, where `module` cannot be imported."""
    code = f"import sys, runpy; sys.modules[{module!r}] = None; runpy.run_module('braze')"
    command = [sys.executable, "-c", code, *arguments]
    environment = os.environ | environment
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=300, check=False
    )


def test_help_needs_no_torch():
    result = run_without("torch", "generate", "--help")
    assert "--max-tokens" in result.stdout, result.stderr


@pytest.mark.model
def test_a_cached_model_answers_with_no_compiler_transformers_or_network():
    locate(REAL_MODEL)
    arguments = "generate", REAL_MODEL, "What is the capital of France?", "--max-tokens", "16"
    result = run_without("transformers", *arguments, PATH="", HF_HUB_OFFLINE="1")
    assert result.returncode == 0, result.stderr
    assert "Paris" in result.stdout


def test_serve_refuses_a_busy_port_or_an_empty_key_before_it_loads(run):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen" in run("serve", "absent/", "--port", taken.getsockname()[1])[0]
    assert "--api-key is empty" in run("serve", "absent/", "--api-key", "")[0]


def test_generate_and_chat_take_an_adapter(run, folder, llm, tmp_path):
    lora = write_adapter(tmp_path, load_oracle(folder))
    expected = llm.chat([user("Hi")], GREEDY, lora_request=lora)[0].outputs[0].text
    assert expected != reply(llm, user("Hi"))
    assert run("generate", folder, "Hi", "--lora", tmp_path, *OPTIONS)[1] == f"{expected}\n"
    assert expected in run("chat", folder, "--lora", tmp_path, *OPTIONS, stdin="Hi\n")[1]


@pytest.mark.parametrize(
    ("modules", "message"),
    [
        (["sql"], "takes NAME=PATH"),
        (["a=.", "a=.."], "'a' would be the name of two models"),
        (["base=."], "'base' would be the name of two models"),
        (["a=./absent"], "no adapter folder"),
    ],
)
def test_serve_checks_its_adapters_before_it_loads(run, tmp_path, modules, message):
    options = [part for each in modules for part in ("--lora-modules", each)]
    code, _, _ = run("serve", tmp_path, "--served-model-name", "base", "--enable-lora", *options)
    assert message in code
