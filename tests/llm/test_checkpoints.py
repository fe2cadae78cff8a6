"""Checkpoints as people really have them."""

import json
import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file

from braze import LLM, SamplingParams
from braze.errors import BrazeWarning, ModelError
from tests.llm.checkpoints import (
    BOS,
    EOS,
    TEMPLATE,
    edit_json,
    load_oracle,
    oracle_logits,
    write_checkpoint,
)

HELLO = [{"role": "user", "content": "Hello"}]
TOKENS = [5, 6, 7]
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def load(folder):
    return LLM(folder, quantization="none", device="cpu")


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
def test_each_of_several_eos_ids_ends_an_answer(tmp_path, dictate, file):
    (write_checkpoint(tmp_path) / "generation_config.json").write_text("{}")
    edit_json(tmp_path / file, eos_token_id=[9, 11])
    llm = load(tmp_path)
    for eos in (9, 11, EOS):
        output, _ = dictate(llm, TOKENS, [40, eos, 41])
        assert (output.token_ids, output.finish_reason) == ([40, eos], "stop")


@pytest.mark.parametrize("names", [[EMBEDDING], [HEAD], [EMBEDDING, HEAD]])
def test_tied_embeddings_under_either_name_or_both(tmp_path, names):
    path = write_checkpoint(tmp_path, tie_word_embeddings=True) / "model.safetensors"
    expected, weights = oracle_logits(load_oracle(tmp_path), TOKENS), load_file(path)
    table = weights.pop(EMBEDDING)
    save_file(weights | {name: table.clone() for name in names}, path)
    with warnings.catch_warnings(action="error"):
        llm = load(tmp_path)
    torch.testing.assert_close(llm.logits(TOKENS), expected, atol=0.01, rtol=0)
    assert llm.engine._runner._model.head.weight is llm.engine._runner._model.embedding.table


def test_a_stored_head_that_differs_is_used_as_transformers_uses_it(tmp_path):
    edit_json(write_checkpoint(tmp_path) / "config.json", tie_word_embeddings=True)
    with pytest.warns(BrazeWarning, match="differs from the embedding"):
        logits = load(tmp_path).logits(TOKENS)
    expected = oracle_logits(load_oracle(tmp_path), TOKENS)
    torch.testing.assert_close(logits, expected, atol=0.01, rtol=0)


def test_a_head_that_is_neither_tied_nor_stored(tmp_path):
    write_checkpoint(tmp_path, tie_word_embeddings=True)
    edit_json(tmp_path / "config.json", tie_word_embeddings=None)
    with pytest.raises(ModelError, match="tie_word_embeddings is not true"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("chat_template.jinja", TEMPLATE),
        ("chat_template.json", json.dumps({"chat_template": TEMPLATE})),
    ],
)
def test_the_chat_template_in_a_file_of_its_own_or_absent(tmp_path, llm, file, content):
    edit_json(write_checkpoint(tmp_path) / "tokenizer_config.json", chat_template=None)
    params, bare = SamplingParams(temperature=0), load(tmp_path)
    assert bare.generate("Hi", params) == llm.generate("Hi", params)
    with pytest.raises(ModelError, match="no chat template"):
        bare.chat(HELLO)
    (tmp_path / file).write_text(content)
    assert load(tmp_path).chat(HELLO, params) == llm.chat(HELLO, params)


def test_bos_is_never_doubled(llm):
    [chat] = llm.chat(HELLO)
    for result in (chat, *llm.generate([chat.prompt, "Hello", "<s>"])):
        assert result.prompt_token_ids[0] == BOS
        assert result.prompt_token_ids.count(BOS) == 1


def test_content_as_a_list_of_text_parts(llm):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert "[user]a\nb</s>" in llm.chat([{"role": "user", "content": parts}])[0].prompt
