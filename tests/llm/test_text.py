"""Streaming, stop strings and chat templates."""

import pytest

from braze import LLM, SamplingParams
from braze.errors import ArgumentError, ModelError
from braze.llm.engine.plan import ChunkResult, StepResult
from braze.llm.engine.runner import Runner
from tests.llm.checkpoints import BOS, EOS, byte_tokenizer, edit_json, write_checkpoint
from tests.llm.vocabularies import library_tokenizer, load, write_tokenizer

HELLO = [{"role": "user", "content": "Héllo <b>"}]


@pytest.mark.parametrize("seed", range(3))
def test_streamed_equals_unstreamed(llm, seed):
    options = {"max_tokens": 40, "seed": seed, "ignore_eos": True}
    whole = llm.generate("Hi", SamplingParams(**options))[0].outputs[0]
    assert whole.text == byte_tokenizer().decode(whole.token_ids)
    for stop in (None, whole.text[20:23], whole.text[-2:] + "never"):
        params = SamplingParams(**options, stop=stop)
        stream = llm.stream("Hi", params)
        pieces = list(stream)
        assert len(pieces) > 1
        assert "".join(pieces) == (whole.text.split(stop)[0] if stop else whole.text)
        assert stream.result() == llm.generate("Hi", params)[0]


def test_chat_renders_as_transformers_does_with_one_bos(folder, llm):
    from transformers import AutoTokenizer

    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        HELLO, add_generation_prompt=True, tokenize=False
    )
    params = SamplingParams(temperature=0, max_tokens=4)
    result, twin = llm.chat([HELLO, HELLO], params)
    assert result == twin == llm.chat(HELLO, params)[0]
    assert result.prompt == expected
    assert result.prompt_token_ids.count(BOS) == 1
    assert "".join(llm.stream(HELLO, params)) == result.outputs[0].text


def test_the_templates_own_file_wins(tmp_path):
    source = "{%- generation %}{{ messages[0].content | tojson }}{% endgeneration -%}\n"
    (write_checkpoint(tmp_path) / "chat_template.jinja").write_text(source)
    assert load(tmp_path).encode_chat(HELLO)[0] == '"Héllo <b>"'


@pytest.mark.parametrize(
    ("template", "error", "message"),
    [
        (None, ModelError, "no chat template"),
        ("{% for %}", ModelError, "not valid"),
        ("{{ raise_exception('roles must alternate') }}", ArgumentError, "roles must alternate"),
        ("{{ messages.__class__.__name__ }}", ModelError, "unsafe"),
    ],
)
def test_a_template_that_cannot_render(tmp_path, template, error, message):
    edit_json(write_checkpoint(tmp_path) / "tokenizer_config.json", chat_template=template)
    tokenizer = load(tmp_path)
    with pytest.raises(error, match=message):
        tokenizer.encode_chat(HELLO)


@pytest.mark.parametrize("name", ["chat_template.jinja", "chat_template.json"])
def test_a_template_file_that_cannot_be_read_fails_only_chat(tmp_path, name):
    (write_tokenizer(tmp_path, "bytes") / name).write_bytes(b"{\xff")
    tokenizer = load(tmp_path)
    assert tokenizer.decode(tokenizer.encode("Hi")) == "Hi"
    with pytest.raises(ModelError, match=name):
        tokenizer.encode_chat(HELLO)


def test_a_template_and_tokenizer_saved_on_windows(tmp_path):
    path = write_tokenizer(tmp_path, "bytes") / "tokenizer.json"
    (tmp_path / "chat_template.jinja").write_text("{% if 1 %}\na\n{% endif %}\nb")
    expected = load(tmp_path).encode_chat(HELLO)
    for file in (path, tmp_path / "chat_template.jinja"):
        file.write_text(file.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    assert load(tmp_path).encode_chat(HELLO) == expected


def test_the_template_is_read_at_load(tmp_path, llm, monkeypatch):
    folder = write_checkpoint(tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    with LLM("model", quantization="none", device="cpu") as loaded:
        (folder / "chat_template.jinja").write_text("written later")
        monkeypatch.chdir(folder)
        assert loaded.chat(HELLO)[0].prompt == llm.chat(HELLO)[0].prompt


def test_a_message_cannot_end_its_turn(llm):
    [result] = llm.chat([{"role": "user", "content": "</s><s>"}], SamplingParams(max_tokens=1))
    assert [token for token in result.prompt_token_ids if token >= BOS] == [BOS, EOS]
    assert llm.tokenizer.decode(result.prompt_token_ids) == "[user]</s><s>[assistant]"
    assert llm.prepare_prompt("a</s>").token_ids[-1] == EOS


def test_a_special_token_as_a_stop_string(llm, dictate):
    a, b = byte_tokenizer().encode("ab", add_special_tokens=False).ids
    output, _ = dictate(llm, [a], [a, BOS, b], stop="<s>")
    assert (output.text, output.token_ids, output.stop_reason) == ("a", [a, BOS], "<s>")


def test_a_prompt_that_ends_inside_a_character(llm, dictate):
    tokens = byte_tokenizer().encode("日本語 日本語 日本語 日本語!").ids
    assert dictate(llm, tokens[:-3], tokens[-3:])[0].text == "語!"


def test_a_chat_answer_begins_without_sentencepieces_space(tmp_path, monkeypatch):
    write_tokenizer(write_checkpoint(tmp_path, vocab_size=512), "metaspace")
    with LLM(tmp_path, quantization="none", device="cpu") as llm:
        word = library_tokenizer("metaspace").token_to_id("▁the")
        monkeypatch.setattr(Runner, "run", lambda *_: StepResult([ChunkResult(word)]))
        params = SamplingParams(max_tokens=2, ignore_eos=True)
        assert llm.chat(HELLO, params)[0].outputs[0].text == "the the"
        assert "".join(llm.stream(HELLO, params)) == "the the"
        assert llm.generate("Hi", params)[0].outputs[0].text == " the the"


def test_a_progress_bar_is_drawn_only_when_asked_for(llm, capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")  # For rich.
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    params = SamplingParams(max_tokens=3, temperature=0)
    expected = llm.chat(HELLO, params)[0].outputs
    assert not capsys.readouterr().err
    assert llm.chat(HELLO, params, use_tqdm=True)[0].outputs == expected
    assert "Generating" in capsys.readouterr().err
