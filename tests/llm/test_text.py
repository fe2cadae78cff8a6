"""Streaming, stop strings and chat templates."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers

from braze import SamplingParams
from braze.errors import ArgumentError, ModelError
from braze.llm.text.chat_template import ChatTemplate
from braze.llm.text.detokenizer import Detokenizer
from tests.llm.checkpoints import BOS, byte_tokenizer, edit_json, write_checkpoint

HELLO = [{"role": "user", "content": "Héllo <b>"}]


def sentencepiece_tokenizer():
    """As Llama 2's: it drops a leading space, and spells rare characters in bytes."""
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", "a", "b", "▁a", "ab"]
    vocabulary = {piece: id_ for id_, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("a", "b")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return tokenizer


TOKENIZERS = [byte_tokenizer(), sentencepiece_tokenizer()]


def texts(shortest, longest):
    return st.text("ab é語🙂", min_size=shortest, max_size=longest)


@pytest.mark.parametrize("tokenizer", TOKENIZERS, ids=["bytes", "sentencepiece"])
@given(prompt=texts(0, 3), text=texts(1, 20), stops=st.lists(texts(1, 3), max_size=2))
def test_text_only_grows_and_ends_before_the_stop(tokenizer, prompt, text, stops):
    tokens = tokenizer.encode("a" + prompt, add_special_tokens=False).ids
    detokenizer = Detokenizer(tokenizer.decode, tokens, tuple(stops))
    shown, given_so_far = [], []
    for token in tokenizer.encode(text, add_special_tokens=False).ids:
        given_so_far.append(token)
        detokenizer.update(tokens + given_so_far, final=False)
        if detokenizer.stopped_by:
            break
        shown.append(detokenizer.certain_text())
    assert all(detokenizer.text.startswith(each) for each in shown)
    assert bool(detokenizer.stopped_by) == any(stop in text for stop in stops)
    if detokenizer.stopped_by:
        assert detokenizer.text == text[: text.index(detokenizer.stopped_by)]
        assert not any(stop in detokenizer.text for stop in stops)
    else:
        assert detokenizer.text == text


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
    assert ChatTemplate(tmp_path).render(HELLO) == '"Héllo <b>"'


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
    with pytest.raises(error, match=message):
        ChatTemplate(tmp_path).render(HELLO)


def test_a_progress_bar_is_drawn_only_when_asked_for(llm, capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")  # For rich.
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    params = SamplingParams(max_tokens=3, temperature=0)
    expected = llm.chat(HELLO, params)[0].outputs
    assert not capsys.readouterr().err
    assert llm.chat(HELLO, params, use_tqdm=True)[0].outputs == expected
    assert "Generating" in capsys.readouterr().err
