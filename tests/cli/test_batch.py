"""`braze batch`. Its answers are held to `LLM`'s and the server's."""

import io
import json
import os
import signal
import stat
import subprocess
import sys
import threading
from contextlib import nullcontext

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from braze import SamplingParams
from braze.errors import RankError
from braze.server.preparation import Preparer
from braze.server.protocols.routes import PROTOCOLS
from tests.llm.adapters import write_adapter
from tests.llm.checkpoints import edit_json, load_oracle, write_checkpoint
from tests.server.scripted import TEMPLATE, Script, write_agent_checkpoint
from tests.server.serving import (
    CHAT,
    HELLO,
    MESSAGES,
    RESPONSES,
    TEXT,
    load,
    serving_model,
)

GREEDY = {"max_tokens": 4, "temperature": 0}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), max_position_embeddings=100_000)


@pytest.fixture(scope="module")
def llm(folder):
    with load(folder) as llm:
        yield llm


def line(custom_id, url=TEXT, **body):
    body = body if url != TEXT else {"prompt": f"To {custom_id}", **GREEDY} | body
    fields = {"custom_id": custom_id, "method": "POST", "url": url, "body": body}
    return json.dumps(fields, ensure_ascii=False)


def text_of(entry):
    return entry["response"]["body"]["choices"][0]["text"]


def expected_texts(llm, names, **params):
    results = llm.generate([f"To {each}" for each in names], SamplingParams(**GREEDY | params))
    return {name: each.outputs[0].text for name, each in zip(names, results, strict=True)}


class Job:
    def __init__(self, folder, model, run):
        self.source, self.target = folder / "in.jsonl", folder / "out é.jsonl"
        self.model, self._run, self.loads = model, run, 0

    def write(self, *lines):
        self.source.write_text("".join(f"{each}\n" for each in lines), "utf-8")
        return self

    def arguments(self):
        return "batch", self.model, "-i", self.source, "-o", self.target

    def run(self, *options, **more):
        code, out, self.err = self._run(*self.arguments(), *options, **more)
        assert not out
        return code

    def entries(self):
        return list(map(json.loads, self.target.read_bytes().splitlines()))

    def by_id(self):
        named = [each for each in self.entries() if each["custom_id"] is not None]
        found = {each["custom_id"]: each for each in named}
        assert len(found) == len(named)
        return found

    def texts(self):
        return {name: text_of(each) for name, each in self.by_id().items() if not each["error"]}

    def assert_refused(self, message):
        before = self.target.read_bytes(), self.source.read_bytes(), self.loads
        assert message in self.run()
        assert (self.target.read_bytes(), self.source.read_bytes(), self.loads) == before


@pytest.fixture
def job(tmp_path, folder, llm, run, monkeypatch):
    def loaded(*_, **__):
        job.loads += 1
        return nullcontext(job.llm)

    monkeypatch.setattr("braze.LLM", loaded)
    job = Job(tmp_path, folder, run)
    job.llm = llm
    return job


def without_names(value):
    """Ids and times differ from one answer to the next, and so does what was cached."""
    if isinstance(value, list):
        return list(map(without_names, value))
    if not isinstance(value, dict):
        return value
    varying = "id", "created", "created_at", "completed_at"
    return {key: without_names(each) for key, each in value.items() if key not in varying}


def assert_as_the_server_answers(job, bodies):
    job.write(*(line(index, url, **body) for index, (url, body) in enumerate(bodies)))
    assert job.run("--served-model-name", "org/tiny") == 0
    entries = job.by_id()
    with serving_model(job.llm) as server:
        for index, (url, body) in enumerate(bodies):
            status, text = server.send(url, body)
            response = entries[index]["response"]
            assert (response["status_code"], not entries[index]["error"]) == (status, status == 200)
            assert without_names(response["body"]) == without_names(json.loads(text))
    return [entries[index]["response"]["body"] for index in range(len(bodies))]


def test_each_route_that_generates_answers_as_the_server_does(job, folder):
    with load(folder, enable_prefix_caching=False) as job.llm:
        chat, text, *_ = assert_as_the_server_answers(
            job,
            [
                (CHAT, {"messages": HELLO, "model": "org/tiny", "logprobs": True, **GREEDY}),
                (
                    TEXT,
                    {"prompt": ["a", "b"], "n": 2, "max_tokens": 4, "seed": 1, "temperature": 1},
                ),
                (TEXT, {"prompt": "abc", "echo": True, "logprobs": 1, **GREEDY, "max_tokens": 0}),
                (TEXT, {"prompt": "a", "structured_outputs": {"choice": ["b", "c"]}, **GREEDY}),
                (RESPONSES, {"input": "Hi", "max_output_tokens": 16, "temperature": 0}),
                (MESSAGES, {"messages": HELLO, **GREEDY}),
                ("/tokenize", {"prompt": "Hi"}),
                (CHAT, {"messages": HELLO, "model": "other"}),
                (CHAT, {"messages": HELLO, "temprature": 1}),
                (CHAT, {"messages": HELLO, "max_tokens": 100_000}),
                ("/v1/embeddings", {"input": "Hi"}),
            ],
        )
    assert ChatCompletion.model_validate(chat).usage.completion_tokens == 4
    assert len(Completion.model_validate(text).choices) == 4


def test_embeddings_and_scores_are_the_servers(job, folder):
    with load(folder, runner="pooling", enable_prefix_caching=False) as job.llm:
        bodies = [
            ("/v1/embeddings", {"input": [f"text {each}" for each in range(150)]}),
            ("/v1/rerank", {"query": "a", "documents": ["b", "a"]}),
            ("/v1/embeddings", {"input": "a", "encoding_format": "base64"}),
        ]
        assert len(assert_as_the_server_answers(job, bodies)[0]["data"]) == 150


def test_a_line_may_name_an_adapter(job, llm, folder, tmp_path):
    lora = write_adapter(tmp_path / "lora", load_oracle(folder))
    assert job.write(line("a", model="sql")).run("--lora-modules", f"sql={lora.lora_path}") == 0
    [tuned] = llm.generate("To a", SamplingParams(**GREEDY), lora_request=lora)
    assert job.texts() == {"a": tuned.outputs[0].text} != expected_texts(llm, "a")


def test_killed_twice_and_without_the_serve_extra_it_gives_each_result_once(job, llm):
    """A request that never ends keeps the job running until it is killed."""
    names = [f"r{each}" for each in range(600)]
    lines = [line(name, max_tokens=12) for name in names]
    blocked = (
        "sys.modules.update(fastapi=None, starlette=None, prometheus_client=None, uvicorn=None)"
    )
    code = f"import runpy, sys; {blocked}; runpy.run_module('braze')"
    command = [sys.executable, "-c", code, *job.arguments(), "--quantization", "none"]
    settings = {"BRAZE_DEVICE": "cpu", "BRAZE_COMPUTE_UNITS": "1"}
    kept = b""
    for given, count in (300, 50), (600, 350):  # However far the first gets, the second has work.
        job.write("{", line("endless", max_tokens=99_000, ignore_eos=True), *lines[:given])
        with subprocess.Popen(command, env=os.environ | settings) as process:
            try:
                while not (job.target.exists() and job.target.read_bytes().count(b"\n") >= count):
                    with pytest.raises(subprocess.TimeoutExpired):
                        process.wait(0.01)
                assert "another run is writing" in job.run()
            finally:
                process.kill()
        assert job.target.read_bytes().startswith(kept)
        kept = job.target.read_bytes().rpartition(b"\n")[0]
    assert job.write("{", *lines).run() == 0
    assert job.target.read_bytes().startswith(kept)
    assert job.texts() == expected_texts(llm, names, max_tokens=12)
    assert len(job.entries()) == 601
    assert set(job.target.parent.iterdir()) == {job.source, job.target}


def test_it_takes_the_steps_of_generate_and_reads_only_a_little_ahead(job, folder, monkeypatch):
    def count_steps(work):
        def counted(**options):
            queued.append(engine.queued)
            written.append(job.target.stat().st_size if job.target.exists() else 0)
            step(**options)

        with load(folder, speculative_config={"method": "none"}) as job.llm:
            engine, step, queued, written = job.llm.engine, job.llm.engine.step, [], []
            monkeypatch.setattr(engine, "step", counted)
            work()
        return queued, written

    names = list(map(str, range(500)))
    plain, _ = count_steps(lambda: expected_texts(job.llm, names))
    queued, written = count_steps(job.write(*map(line, names)).run)
    assert len(queued) == len(plain)
    assert max(queued) <= 64 + 128
    assert len(set(written)) >= 500 // 64
    job.write(*(line(f"long {each}", prompt="a" * 100) for each in range(20))).target.unlink()
    monkeypatch.setattr("braze.batch.runner._WAITING_TOKENS", 300)
    assert count_steps(job.run)[0][0] == 3


@pytest.mark.parametrize("stop", [KeyboardInterrupt, RankError("rank 1 died")])
def test_ctrl_c_or_a_failed_engine_leaves_no_entry_for_what_was_running(job, llm, stop):
    def stopping(**options):
        if job.target.stat().st_size:
            raise stop
        step(**options)

    step = llm.engine.step
    job.write(line("a", max_tokens=1), line("b"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(llm.engine, "step", stopping)
        assert job.run() == (130 if stop is KeyboardInterrupt else "braze: error: rank 1 died")
    assert list(job.by_id()) == ["a"]
    assert job.run() == 0
    assert list(job.texts()) == ["a", "b"]
    assert "has entries for 1 of 2 lines" in job.err


BAD = [
    ('{"custom_id": "x", ', None, "invalid_json_line"),
    ('{"custom_id": "x", ', None, "invalid_json_line"),
    ("[" * 5000, None, "invalid_json_line"),
    ("[]", None, "invalid_json_line"),
    (line(None), None, "missing_custom_id"),
    (line(True), None, "missing_custom_id"),
    (line("a", max_tokens=1), None, "duplicate_custom_id"),
    (line("a"), None, "duplicate_custom_id"),
    (line("get").replace("POST", "GET"), "get", "invalid_method"),
    (line("url", "/v1/images"), "url", "invalid_url"),
    (f'{{"custom_id": 7, "url": "{TEXT}"}}', 7, "invalid_body"),
    (line("long", prompt="a" * 20_000), None, "line_too_long"),
    (line("caf\udce9"), None, "invalid_encoding"),
]


def test_a_bad_line_gets_one_error_entry_and_the_rest_go_on(job, llm, monkeypatch):
    monkeypatch.setattr("braze.server.limits.MAX_BODY_BYTES", 8000)
    lines = [line("a"), *(each[0] for each in BAD), line("b", stream=True)]
    job.source.write_text("\n".join(lines), "utf-8", "surrogateescape")
    assert job.run() == 0
    assert f"2 succeeded and {len(BAD)} failed" in job.err
    assert "the first error: line 2: it is not valid JSON" in job.err
    errors = [(x["error"]["line"], x["custom_id"], x["error"]["code"]) for x in job.entries()[:-2]]
    assert errors == [(number, *each[1:]) for number, each in enumerate(BAD, 2)]
    assert job.texts() == expected_texts(llm, "ab")
    written = job.target.read_bytes()
    assert (job.run(), job.loads, job.target.read_bytes()) == (0, 1, written)


def test_a_fault_at_one_line_is_its_entry_until_errors_are_retried(job, llm):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Preparer, "prepare", lambda *_: 1 / 0)
        assert job.write(line("a")).run() == 1
    assert job.entries()[0]["response"]["status_code"] == 500
    assert (job.run(), job.loads) == (1, 1)
    assert "--retry-errors" in job.err
    assert job.run("--retry-errors") == 0
    assert job.texts() == expected_texts(llm, "a")


@pytest.mark.parametrize("last", [lambda: 1 / 0, lambda: "Infinity}", lambda: '"\\ud800"}'])
def test_an_answer_that_cannot_be_written_as_json_is_an_error_entry(job, monkeypatch, last):
    def render(*_):
        yield '{"a":'
        yield last()

    [chat] = (each for each in PROTOCOLS if each.path == CHAT)
    monkeypatch.setattr(chat, "render", render)
    assert job.write(line("a", CHAT, messages=HELLO, max_tokens=1), line("b")).run() == 0
    assert (job.by_id()["a"]["response"]["status_code"], list(job.texts())) == (500, ["b"])
    assert (job.run(), job.loads) == (0, 1)


def test_json_that_the_model_wrote_stays_on_one_line(job, tmp_path_factory, monkeypatch):
    """Between tags, a value keeps the model's own white space."""
    arguments = {"at": {"city": "Å\u2028\x85😀"}}
    spelt = json.dumps(arguments["at"], indent=1, ensure_ascii=False)
    call = f"<function=weather>\n<parameter=at>\n{spelt}\n</parameter>\n</function>"
    schema = {"type": "object", "properties": {"at": {"type": "object"}}}
    tools = [{"name": "weather", "input_schema": schema}]
    job.write(line("a", MESSAGES, messages=HELLO, tools=tools, max_tokens=200))
    folder = write_agent_checkpoint(tmp_path_factory.mktemp("agent"))
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE + "{# <parameter= #}")
    with load(folder) as job.llm:
        Script(job.llm, monkeypatch).say(f"<tool_call>\n{call}\n</tool_call>")
        assert job.run() == 0
    [entry] = job.target.read_text("utf-8").splitlines()
    assert json.loads(entry)["response"]["body"]["content"][0]["input"] == arguments
    assert (job.run(), job.loads) == (0, 1)


@pytest.mark.parametrize(
    "change", [lambda path: path.write_bytes(b""), lambda path: path.rename(f"{path}.old")]
)
def test_an_output_that_changes_during_a_run_is_noticed(job, llm, change):
    def changing(**options):
        if job.target.stat().st_size:
            change(job.target)
            patch.undo()
        step(**options)

    step = llm.engine.step
    job.write(line("a", max_tokens=1), line("b"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(llm.engine, "step", changing)
        assert "was moved or changed during the run" in job.run()
    assert (job.run(), sorted(job.texts())) == (0, ["a", "b"])


@pytest.mark.parametrize(
    "saved",
    [
        lambda lines: "\ufeff" + "\r\n".join(lines) + "\r\n",
        "\r".join,
        lambda lines: "\n \n" + " \t\n\n".join(lines) + "\n\n",
        lambda lines: "".join(f"\ufeff{each}\n" for each in lines),
        lambda lines: "\n".join(
            json.dumps(json.loads(each), sort_keys=True) for each in lines[::-1]
        ),
    ],
)
def test_a_file_as_people_save_it_is_the_same_job(job, llm, saved):
    names = ["a\u2028b", "é\x85\x0c"]
    lines = list(map(line, names))
    job.source.write_bytes(saved(lines).encode())
    assert job.run() == 0
    assert (job.texts(), len(job.entries())) == (expected_texts(llm, names), 2)
    assert (job.write(*lines).run(), job.loads) == (0, 1)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a named pipe")
def test_stdin_and_a_pipe_can_be_the_input(job):
    os.mkfifo(job.source)
    threading.Thread(target=job.write, args=[line("a")], daemon=True).start()
    assert job.run() == 0
    job.source = "-"
    stdin = io.TextIOWrapper(io.BytesIO(f"{line('a')}\n{line('b')}".encode()))
    assert job.run(stdin=stdin) == 0
    assert list(job.texts()) == ["a", "b"]


def test_the_output_may_be_cut_anywhere(job, llm):
    job.write(line("a"), "{", line("b")).run()
    whole, expected = job.target.read_bytes(), expected_texts(llm, "ab")
    ends = [place for place, byte in enumerate(whole) if byte == ord("\n")]
    cuts = [whole[:end] for end in (0, 1, 13, 60, *(x + y for x in ends for y in (-1, 0, 1, 5)))]
    resaved = b"\xef\xbb\xbf" + whole[: ends[1] + 1].replace(b"\n", b"\r\n\r\n")
    for cut in *cuts, whole[: ends[0] + 1] + bytes(99), whole[: ends[0] + 5] + bytes(99), resaved:
        job.target.write_bytes(cut)
        assert job.run() == 0
        assert job.target.read_bytes().startswith(cut.rpartition(b"\n")[0])
        job.target.write_bytes(job.target.read_bytes().replace(b"\r\n\r\n", b"\n"))
        assert (job.texts(), len(job.entries())) == (expected, 3)


def test_lines_may_be_added_removed_and_mended_between_runs(job, llm):
    job.write(line("a"), line("b"), line("c", max_tokens=-1), line("d")[:-1], "[]").run()
    done = job.by_id()
    real = job.target.rename(job.target.with_name("real"))
    real.chmod(0o640)
    job.target.symlink_to(real)
    assert job.write(*map(line, "edca"), "", "[]").run() == 0
    assert job.texts() == expected_texts(llm, "abcde")
    assert [job.by_id()[each] for each in "ab"] == [done[each] for each in "ab"]
    assert [each["error"]["line"] for each in job.entries() if each["error"]] == [6]
    assert (job.target.is_symlink(), stat.S_IMODE(real.stat().st_mode)) == (True, 0o640)


def test_an_input_that_changes_during_a_run_is_noticed(job, llm, monkeypatch):
    def load_and_edit(*_, **__):
        job.write(line("a"), line("b", max_tokens=1))
        return nullcontext(llm)

    monkeypatch.setattr("braze.LLM", load_and_edit)
    assert "changed while it was read" in job.write(line("a"), line("b")).run()
    assert job.run() == 0
    assert job.texts() == expected_texts(llm, "a") | expected_texts(llm, "b", max_tokens=1)


def test_an_output_that_is_not_this_jobs_is_left_alone(job, folder):
    job.write(line("a"), "{").run()
    ours = job.target.read_bytes()
    job.target.write_bytes(ours + ours[:20])
    job.write(line("b"), line("a", max_tokens=1)).assert_refused("line 2 of")
    job.write(line("b"), "{").assert_refused("another job's results")
    job.write(line("a")).model = "other/model"
    job.assert_refused("another model's results")
    job.model = f"{folder}/../{folder.name}/"
    theirs = b'{"id":"batch_req_1","custom_id":"a","response":{},"error":null}'
    for content in b"notes", theirs, theirs + b"\n", bytes(9), ours[:20] + b"\n" + ours:
        job.target.write_bytes(content)
        job.assert_refused("line 1 of")
    job.target.write_bytes(ours)
    assert (job.run(), job.loads) == (0, 1)
    job.target.unlink()
    job.target.hardlink_to(job.source)
    job.assert_refused("is the input too")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no request (it is empty)"),
        (line("a").encode("utf-16"), "(line 1: it is not UTF-8)"),
        (json.dumps([json.loads(line("a"))], indent=1).encode(), "(line 1: it is not valid JSON"),
        (line("a", model="gpt-4o").encode(), "add --served-model-name 'gpt-4o'"),
    ],
)
def test_a_file_of_which_no_line_could_succeed_is_refused_whole(job, content, message):
    job.source.write_bytes(content)
    assert message in job.run()
    assert (job.loads, list(job.source.parent.iterdir())) == (0, [job.source])


def test_paths_that_cannot_be_used(job, tmp_path):
    assert "in.jsonl cannot be read" in job.run()
    job.write(line("a")).target = tmp_path
    assert "must be a plain file" in job.run()
    job.target = tmp_path / "absent" / "out"
    assert "there is no folder" in job.run()
    job.target = "-"
    assert "the output must be a file" in job.run()


def test_a_full_disk_loses_nothing(job, llm):
    resource = pytest.importorskip("resource")

    def run_with_room(size, *options):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
        try:
            return job.run(*options)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            signal.signal(signal.SIGXFSZ, handler)

    names = "abcdef"
    expected = expected_texts(llm, names)
    job.write("{", *map(line, names))
    assert "cannot be written: File too large" in run_with_room(1500)
    whole_lines = job.target.read_bytes().rpartition(b"\n")[0] + b"\n"
    assert "cannot be written" in run_with_room(100, "--retry-errors")  # There is none for a copy.
    assert job.target.read_bytes() == whole_lines
    assert job.run() == 0
    assert (job.texts(), len(job.entries())) == (expected, 7)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_is_shown(job, monkeypatch, is_terminal):
    for name, value in {"TTY_COMPATIBLE": "1", "TERM": "xterm", "COLUMNS": "100"}.items():
        monkeypatch.setenv(name, value)  # For rich.
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    monkeypatch.setattr("braze.cli.batch._LOG_SECONDS", 0)
    job.write(line("a"), line("b")).run()
    assert "0 of 2 lines, 0 failed" in job.err
    assert "2 of 2 lines, 0 failed" in job.err
    assert ("━" in job.err) == is_terminal
