"""A tokenizer's settings from all of its files, against transformers, and prompts of any size."""

import json
import random
import sys
import threading

import pytest

from braze.errors import ArgumentError, ContextLengthError, ModelError
from braze.llm.sources.hub import locate
from braze.llm.text import tokenizer as tokenizer_module
from braze.llm.text.detokenizer import Detokenizer
from tests.llm.checkpoints import REAL_MODEL
from tests.llm.vocabularies import KINDS, library_tokenizer, load, tokenizer_of, write_tokenizer

FRAGMENTS = (
    *("the", "cat", " ", "  ", "\n", "\n\n", "é", "語", "🙂", "A", "1", "<", "<table>"),
    *("<s>", "</s>", "<|im_end|>", "<think>", "<|image_pad|>", "<extra>", "saw"),
)


def random_texts(count=150):
    generator = random.Random(0)
    return ["".join(generator.choices(FRAGMENTS, k=generator.randint(1, 8))) for _ in range(count)]


def added_tokens_decoder(kind, *new):
    """As transformers writes it: the tokens of tokenizer.json, and then the `new` ones."""
    tokenizer = library_tokenizer(kind)
    listed = {
        id_: each.__getstate__() for id_, each in tokenizer.get_added_tokens_decoder().items()
    }
    return listed | dict(enumerate(new, tokenizer.get_vocab_size()))


def assert_as_transformers(folder):
    from transformers import AutoTokenizer

    oracle, tokenizer = AutoTokenizer.from_pretrained(folder), load(folder)
    for text in random_texts():
        token_ids = oracle.encode(text, add_special_tokens=False)
        assert tokenizer.encode(text, add_special_tokens=False) == token_ids, text
        assert tokenizer.encode("a" + text) == oracle.encode("a" + text), text
        answer = Detokenizer(tokenizer, [], is_chat=True)
        answer.update(token_ids, final=True)
        expected = oracle.decode(token_ids, skip_special_tokens=True)
        assert answer.text() == tokenizer.decode(token_ids) == expected, text
    messages = [{"role": "system", "content": "the <b> 語"}, {"role": "user", "content": "a\n\ns"}]
    expected = oracle.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert tokenizer.encode_chat(messages)[1] == expected


@pytest.mark.parametrize("kind", KINDS)
def test_tokens_that_only_the_config_adds(tmp_path, kind):
    image = {"content": "<|image_pad|>", "special": True, "normalized": False}
    extra = {"content": "<extra>", "special": False, "normalized": False, "rstrip": True}
    listed = added_tokens_decoder(kind, image, extra)
    write_tokenizer(tmp_path, kind, legacy=False, added_tokens_decoder=listed)
    assert_as_transformers(tmp_path)


@pytest.mark.parametrize("kind", KINDS)
def test_tokens_that_only_the_older_files_add(tmp_path, kind):
    size = library_tokenizer(kind).get_vocab_size()
    write_tokenizer(tmp_path, kind, legacy=False)
    added = {"<|image_pad|>": size, "<extra>": size + 1}
    (tmp_path / "added_tokens.json").write_text(json.dumps(added))
    named = {"eos_token": {"content": "<|image_pad|>", "normalized": False}, "sep_token": "A"}
    (tmp_path / "special_tokens_map.json").write_text(json.dumps(named))
    assert_as_transformers(tmp_path)
    assert load(tmp_path).eos_ids == {size}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("prepend", {"legacy": False}),
        ("prepend", {"legacy": True, "add_prefix_space": False}),
        ("metaspace", {}),
        ("metaspace", {"legacy": True}),
        ("metaspace", {"legacy": False, "add_prefix_space": True}),
        ("metaspace", {"add_prefix_space": False}),
        ("prepend", {"legacy": False, "tokenizer_class": "PreTrainedTokenizerFast"}),
    ],
    ids=str,
)
def test_where_sentencepiece_puts_a_space(tmp_path, kind, settings):
    assert_as_transformers(write_tokenizer(tmp_path, kind, **settings))


@pytest.mark.parametrize("settings", [{}, {"legacy": True}], ids=str)
def test_an_older_file_that_nothing_overrides_is_followed(tmp_path, settings):
    tokenizer = load(write_tokenizer(tmp_path, "prepend", **settings))
    for text in random_texts():
        assert tokenizer.encode("a" + text) == library_tokenizer("prepend").encode("a" + text).ids


@pytest.mark.parametrize("kind", KINDS)
def test_the_config_gives_each_token_its_id(tmp_path, kind):
    library = library_tokenizer(kind)
    renamed, after_a_gap = library.token_to_id("<unk>"), library.get_vocab_size() + 7
    listed = {renamed + 1: {"content": "<|tool|>"}, after_a_gap: {"content": "<|far|>"}}
    path = write_tokenizer(tmp_path, kind, added_tokens_decoder=listed, legacy=False)
    encoded = load(path).encode("<|far|><|tool|>", add_special_tokens=False)
    assert encoded == [after_a_gap, renamed + 1]


@pytest.mark.parametrize("listed", [[], {"x": {}}, {"9": "a"}, {10**9: {"content": "<new>"}}])
def test_added_tokens_that_make_no_sense(tmp_path, listed):
    with pytest.raises(ModelError, match=r"tokenizer_config\.json"):
        load(write_tokenizer(tmp_path, "bytes", added_tokens_decoder=listed))


@pytest.mark.parametrize("kind", KINDS)
def test_the_bytes_of_a_texts_tokens_are_its_bytes(kind):
    tokenizer = tokenizer_of(kind)
    for text in random_texts():
        plain = "a" + text.replace("<", "\ufffd")
        data = b"".join(map(tokenizer.token_bytes, tokenizer.encode(plain)))
        assert data.removeprefix(b"<s>").removeprefix(b" ") == plain.encode()


@pytest.mark.parametrize("kind", KINDS[1:])
def test_byte_tokens(kind):
    tokenizer, token_id = tokenizer_of(kind), library_tokenizer(kind).token_to_id
    for byte in range(256):
        assert tokenizer.token_bytes(token_id(f"<0x{byte:02X}>")) == bytes([byte])
    pieces = ("<0x20>", "<0x41>", "<0xE8>", "▁", "▁the", "</s>")
    texts = [tokenizer.token_text(token_id(piece)) for piece in pieces]
    assert texts == [" ", "A", "\ufffd", " ", " the", "</s>"]
    assert tokenizer.token_bytes(9999) == b""  # Models have more rows than tokens.


@pytest.mark.parametrize("text", ["a\ud800", "a" * 5000 + "\ud800"], ids=["short", "long"])
def test_text_that_is_not_unicode(text):
    with pytest.raises(ArgumentError, match="not valid Unicode"):
        tokenizer_of("bytes").encode(text)


def test_other_threads_run_while_a_long_text_is_tokenised():
    tokenizer, go, ran = tokenizer_of("bytes"), threading.Event(), []
    other = threading.Thread(target=lambda: ran.append(go.wait()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)  # Now the GIL changes hands only when it is released.
    try:
        other.start()
        go.set()
        tokenizer.encode("the cat " * 50_000)
        assert ran
    finally:
        sys.setswitchinterval(interval)
        other.join()


@pytest.fixture
def tokenised(monkeypatch):
    """The length of each text that goes to the library."""
    encode, lengths = tokenizer_module.encode, []

    def counted(backend, text, **options):
        lengths.append(len(text))
        return encode(backend, text, **options)

    monkeypatch.setattr(tokenizer_module, "encode", counted)
    return lengths


@pytest.mark.model
@pytest.mark.parametrize(
    ("character", "count", "limit"),
    [("\x04", 2_800_000, 8192), ("#", 500_000, 4096), ("#", 5_000_000, 8192)],
)
def test_a_long_run_is_refused_early(tokenised, character, count, limit):
    tokenizer, text = load(locate(REAL_MODEL)), character * count
    with pytest.raises(ContextLengthError, match="far more"):
        tokenizer.encode(text, limit=limit)
    with pytest.raises(ContextLengthError, match="far more"):
        tokenizer.encode_chat([{"role": "user", "content": text}], limit=limit)
    assert sum(tokenised) < 60_000


@pytest.mark.model
def test_a_long_run_that_fits_is_taken():
    assert len(load(locate(REAL_MODEL)).encode("#" * 500_000, limit=7813)) == 7813


@pytest.mark.parametrize("kind", KINDS)
def test_only_a_prompt_that_cannot_fit_is_refused(tmp_path, tokenised, kind):
    listed = added_tokens_decoder(kind, {"content": "<|end|>", "special": True, "rstrip": True})
    tokenizer = load(write_tokenizer(tmp_path, kind, added_tokens_decoder=listed))
    for text in (" assistant" * 5000, "<|im_start|>" * 5000, "<|end|>" + " " * 50_000):
        token_ids = tokenizer.encode(text)
        assert tokenizer.encode(text, limit=len(token_ids)) == token_ids
    tokenised.clear()
    with pytest.raises(ContextLengthError):
        tokenizer.encode("".join(random_texts()) * 1000, limit=1000)
    assert sum(tokenised) < 20_000
