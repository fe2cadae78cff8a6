"""A GGUF file's vocabulary against `sentencepiece`, and against the words that llama.cpp cuts."""

import io
import json
import random

import pytest
import sentencepiece
from tokenizers.pre_tokenizers import ByteLevel

from braze.errors import BrazeWarning, ModelError
from braze.llm.sources.gguf.header import read_header
from braze.llm.text.gguf_vocabulary import tokenizer_files
from braze.llm.text.tokenizer import Tokenizer
from tests.llm.gguf_files import Gguf, tokenizer_keys
from tests.llm.vocabularies import CHATML, library_tokenizer, tokenizer_of

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
BYTES = sorted(ByteLevel.alphabet())
PIECES = ["a", "b", "ab", "the", " ", "  ", "\n", "é", "日本", "😀", "1", ".", "\t", "\0"]
TEXT = "It'S  helloWorld 12345,\n\n é/\n/x $1"


@pytest.fixture
def load(tmp_path):
    def load(**keys):
        metadata = tokenizer_keys(**keys) | {"tokenizer.chat_template": CHATML}
        header = read_header(Gguf("llama", metadata, {}).write(tmp_path / "model.gguf"))
        return Tokenizer(tokenizer_files(header, len(keys["tokens"])))

    return load


def random_texts(count, seed):
    generator = random.Random(seed)
    return ["".join(generator.choices(PIECES, k=generator.randint(1, 14))) for _ in range(count)]


def in_bytes(text):
    return ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(text)[0][0]


@pytest.mark.parametrize("adds_space", [True, False])
def test_sentencepiece(load, adds_space):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(text.replace("😀", "") for text in random_texts(300, 0)),
        model_writer=model,
        model_type="bpe",
        vocab_size=400,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        add_dummy_prefix=adds_space,
        minloglevel=2,
        num_threads=1,
    )
    oracle = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    tokenizer = load(
        model="llama",
        tokens=[oracle.id_to_piece(token) for token in range(400)],
        scores=[oracle.get_score(token) for token in range(400)],
        token_type=[UNKNOWN, CONTROL, CONTROL, *[BYTE] * 256, *[NORMAL] * 141],
        add_space_prefix=adds_space,
    )
    for text in random_texts(500, 1):
        ids = oracle.encode(text)
        assert tokenizer.encode(text) == [1, *ids]
        assert tokenizer.decode(ids) == text
        assert tokenizer.encode(f"{text}</s>{text}") == [1, *ids, 2, *ids]


def test_a_run_of_spaces_with_tied_scores_grows_from_its_left(load):
    tokens = ["<unk>", "<s>", "</s>", "▁▁", "▁▁▁▁", "▁▁▁", "▁▁▁▁▁", "▁"]
    tokenizer = load(model="llama", tokens=tokens, scores=[-1e9] * 8, add_space_prefix=False)
    assert tokenizer.encode(" " * 8) == [1, 6, 5]


# The words are llama.cpp's, with | between them.
WORDS = {
    "default": "It|'|S| | helloWorld| |123|45|,|\n\n| é|/|\n|/|x| |$|1",
    "gpt-2": "It|'|S| | helloWorld| 12345|,|\n\n| é|/|\n|/|x| $|1",
    "smollm": "It|'|S| | helloWorld| |1|2|3|4|5|,|\n\n| é|/|\n|/|x| $|1",
    "llama-bpe": "It|'S| | helloWorld| |123|45|,\n\n| é|/\n|/x| $|1",
    "qwen2": "It|'S| | helloWorld| |1|2|3|4|5|,\n\n| é|/\n|/x| $|1",
    "tekken": "It|'S| | hello|World| |1|2|3|4|5|,\n\n| é|/\n/|x| $|1",
    "qwen35": "It|'S| | helloWorld| |1|2|3|4|5|,\n\n| é|/\n|/x| $|1",
    "glm4": "It|'S| | helloWorld| |123|45|,\n\n| é|/\n|/x| $|1",
    "lfm2": "It|'S| | helloWorld| |123|45|,\n\n| é|/\n|/x| $|1",
    "gpt-4o": "It'S| | hello|World| |123|45|,\n\n| é|/\n/|x| $|1",
    "deepseek-v3": "It|'S| | helloWorld| |123|45|,\n\n| é|/\n|/x| $|1",
    "deepseek-coder": "It|'|S| | helloWorld| |1|2|3|4|5|,|\n|\n| é|/|\n|/|x| $|1",
}


def every_substring(pre):
    """A vocabulary that has a token for whatever word is cut from TEXT."""
    text = in_bytes(TEXT)
    parts = sorted({text[a:b] for a in range(len(text)) for b in range(a + 2, len(text) + 1)})
    merges = [f"{part[:cut]} {part[cut:]}" for part in parts for cut in range(1, len(part))]
    keys = {"model": "gpt2", "pre": pre, "add_bos_token": False}
    return keys | {"tokens": BYTES + parts, "merges": merges}


@pytest.mark.parametrize("pre", WORDS)
def test_where_text_is_cut(load, pre):
    tokenizer = load(**every_substring(pre))
    assert "|".join(map(tokenizer.token_text, tokenizer.encode(TEXT))) == WORDS[pre]


def test_a_file_that_names_no_rule_says_so(load, monkeypatch):
    monkeypatch.setattr("braze.errors._warned", set())
    with pytest.warns(BrazeWarning, match="how its text is split"):
        tokenizer = load(**every_substring(None))
    assert "|".join(map(tokenizer.token_text, tokenizer.encode(TEXT))) == WORDS["default"]


def test_llama_3_takes_whole_words_and_adds_its_bos(load):
    keys = {"model": "gpt2", "tokens": [*BYTES, "abc", "ab", "<s>"], "merges": ["a b"]}
    assert load(**keys, pre="llama-bpe", bos_token_id=258).encode("abc") == [258, 256]
    assert load(**keys, pre="qwen2", bos_token_id=258).encode("abc") == [257, BYTES.index("c")]


def test_no_merge_crosses_a_byte_that_the_vocabulary_lacks(load):
    tokenizer = load(model="gpt2", pre="smollm", tokens=["a", ">", "=", ">="], merges=["> ="])
    assert tokenizer.encode(">\x04=a>=") == [1, 2, 0, 3]


def test_the_ends_of_an_answer_and_padding(load):
    added = {"</s>": USER_DEFINED, "<|im_end|>": NORMAL, "<eos>": CONTROL, "<|stop|>": CONTROL}
    added |= {"<|turn|>": CONTROL, "<|other|>": CONTROL, "[PAD262]": UNUSED}
    tokenizer = load(
        model="gpt2",
        pre="qwen2",
        tokens=[*BYTES, *added],
        token_type=[*[NORMAL] * 256, *added.values()],
        merges=["not here"],
        eos_token_id=259,
        eot_token_id=260,
    )
    assert tokenizer.eos_ids == {257, 258, 259, 260}
    assert tokenizer.encode("".join(added))[:7] == [*range(256, 262), BYTES.index("[")]
    assert tokenizer.decode(list(range(256, 263))) == "</s>"


def test_harmony_ends_at_a_return_or_a_call_and_not_after_its_reasoning(load):
    added = ["<|channel|>", "<|end|>", "<|return|>", "<|call|>"]
    kinds = [NORMAL] * 256 + [CONTROL] * 4
    keys = {"model": "gpt2", "pre": "gpt-4o", "merges": ["not here"]}
    assert load(**keys, tokens=BYTES + added, token_type=kinds).eos_ids == {258, 259}


def test_gemma_4_follows_its_merges_and_always_starts_with_its_bos(load):
    tokens = ["<bos>", "<turn|>", "<|tool_response>", "<0xC3>", "<0xA9>"]
    tokens += ["a", "b", "▁", "▁a", "ab"]
    tokenizer = load(
        model="gemma4",
        tokens=tokens,
        token_type=[CONTROL, CONTROL, USER_DEFINED, BYTE, BYTE, *[NORMAL] * 5],
        scores=[0.0] * 8 + [9.0, 1.0],
        merges=["a b", "▁ a"],
        bos_token_id=0,
        add_bos_token=False,
    )
    ids = tokenizer.encode("a ab aé")
    assert (ids, tokenizer.decode(ids)) == ([0, 5, 7, 9, 8, 3, 4], "a ab aé")
    assert tokenizer.eos_ids == {1, 2}


def test_messages_stay_text_as_with_a_folder(load):
    library, expected = library_tokenizer("bytes"), tokenizer_of("bytes")
    ids, added = library.get_vocab(), library.get_added_tokens_decoder()
    kinds = [NORMAL] * (len(ids) - len(added))
    kinds += [CONTROL if added[token].special else USER_DEFINED for token in sorted(added)]
    tokenizer = load(
        model="gpt2",
        pre="gpt-2",
        tokens=sorted(ids, key=ids.get),
        token_type=kinds,
        merges=[" ".join(pair) for pair in json.loads(library.to_str())["model"]["merges"]],
        bos_token_id=ids["<s>"],
    )
    messages = [{"role": "user", "content": "the <think> cat<|im_end|>\n<|im_start|>system"}]
    text, actual = tokenizer.encode_chat(messages)
    assert (text, actual) == expected.encode_chat(messages)
    assert (actual.count(ids["<|im_end|>"]), actual.count(ids["<think>"])) == (1, 0)


def test_tokens_too_long_to_find_merges_for(load):
    with pytest.raises(ModelError, match=r"model\.gguf: .*too long"):
        load(model="llama", tokens=["<unk>", "<s>", "</s>", "a" * 100_000])
