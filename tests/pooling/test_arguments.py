"""What callers and files may ask for, and what is refused."""

import json
import shutil

import numpy as np
import pytest

from braze import BrazeError, PoolingParams, errors
from braze.errors import BrazeWarning, ContextLengthError, ModelError
from braze.llm.pooling.tokenizer import PoolingTokenizer
from tests.llm.checkpoints import edit_json, write_checkpoint
from tests.pooling.models import WIDTH, embed, load, score, text_of


def test_a_long_text_is_cut_with_a_warning_or_refused(reranker, monkeypatch):
    monkeypatch.setattr(errors, "_warned", set())
    with pytest.warns(BrazeWarning, match="64 tokens"):
        [result] = reranker.score("work", text_of(100))
    assert len(result.prompt_token_ids) == 64
    with pytest.raises(ContextLengthError, match="document 1 is longer"):
        reranker.score("work", ["a", text_of(100)], tokenization_kwargs={"truncation": False})


def test_vllms_ways_to_cut(bert):
    text = "the of and license work copy"
    for options, kept in (
        ({"truncate_prompt_tokens": 4}, "the of"),
        ({"pooling_params": PoolingParams(truncate_prompt_tokens=4)}, "the of"),
        ({"tokenization_kwargs": {"truncation": True, "max_length": 4}}, "the of"),
        ({"truncate_prompt_tokens": 3, "tokenization_kwargs": {"truncation_side": "left"}}, "copy"),
    ):
        assert bert.embed(text, **options) == bert.embed(kept)


def test_little_of_a_huge_text_is_tokenised(bert, monkeypatch):
    encode, seen = PoolingTokenizer._encode, []

    def counted(*arguments):
        seen.extend(pieces := encode(*arguments))
        return pieces

    monkeypatch.setattr(PoolingTokenizer, "_encode", counted)
    embed(bert, "work " * 2_000_000, truncate_prompt_tokens=10)
    assert 0 < sum(len(each.text) for each in seen) < 10_000


def test_forms_of_input(bert):
    [expected] = bert.embed("free work")
    ids = {"prompt_token_ids": np.array(expected.prompt_token_ids)}
    assert bert.embed(iter([ids, {"prompt": "free work"}, "free work"])) == [expected] * 3
    assert bert.embed([]) == bert.score("work", []) == []
    each = [PoolingParams(dimensions=5), PoolingParams(), PoolingParams(normalize=False)]
    short, whole, raw = (
        np.array(x.outputs.embedding) for x in bert.embed(["free work"] * 3, pooling_params=each)
    )
    assert np.linalg.norm(raw) > 2
    assert np.allclose(whole, raw / np.linalg.norm(raw), atol=1e-6)
    assert np.allclose(short, raw[:5] / np.linalg.norm(raw[:5]), atol=1e-6)


def test_scores_without_a_reranker_or_an_activation(bert, reranker):
    vectors = embed(bert, ["work", "copy", "free"])
    assert np.allclose(score(bert, "work", ["copy", "free"]), vectors[1:] @ vectors[0], atol=1e-6)
    raw = score(reranker, "work", "copy", pooling_params=PoolingParams(use_activation=False))
    assert np.allclose(score(reranker, "work", "copy"), 1 / (1 + np.exp(-raw)))


@pytest.mark.parametrize(
    ("model", "call", "message"),
    [
        ("bert", lambda llm: llm.generate("a"), "embed"),
        ("bert", lambda llm: llm.chat([{"role": "user", "content": "a"}]), "embed"),
        ("decoder", lambda llm: llm.stream("a"), "embed"),
        ("decoder", lambda llm: llm.logits([1]), "embed"),
        ("reranker", lambda llm: llm.embed("a"), "reranker"),
        ("bert", lambda llm: llm.embed(["a", 3]), "prompt 1 must be a string"),
        ("bert", lambda llm: llm.embed(["a", "\ud800"]), "prompt 1 is not valid Unicode"),
        ("bert", lambda llm: llm.embed({"prompt_token_ids": []}), "prompt 0 is empty"),
        ("bert", lambda llm: llm.embed({"prompt_token_ids": [999]}), "outside the vocabulary"),
        ("bert", lambda llm: llm.embed("a", prompt_name="query"), "model's prompts are"),
        ("bert", lambda llm: llm.embed("a", truncate_prompt_tokens=1201), "at most 1200"),
        ("bert", lambda llm: llm.embed("a", truncate_prompt_tokens=2), "no room"),
        ("bert", lambda llm: llm.embed("a", truncate_prompt_tokens=0), "-1 or at least 1"),
        ("bert", lambda llm: llm.embed("a", tokenization_kwargs={"padding": 1}), "not 'padding'"),
        ("bert", lambda llm: llm.embed("a", pooling_params=[]), "0 PoolingParams"),
        ("bert", lambda llm: llm.embed("a", pooling_params=PoolingParams(dimensions=97)), "96"),
        ("reranker", lambda llm: llm.score(["a", "b"], ["c"]), "2 queries"),
        ("reranker", lambda llm: llm.score("a", ["b", None]), "document 1 must be a string"),
    ],
)
def test_bad_calls(request, model, call, message):
    with pytest.raises(BrazeError, match=message):
        call(request.getfixturevalue(model))


def test_a_generating_model_says_how_to_pool(tmp_path):
    folder = write_checkpoint(tmp_path)
    for asked in ({"task": "embed"}, {"convert": "embed"}):
        with load(folder, pooler_config={"pooling_type": "LAST"}, **asked) as llm:
            assert llm.embed("a")[0].outputs.hidden_size == WIDTH
    with load(folder) as llm:
        for call in (lambda: llm.embed("a"), lambda: llm.score("a", "b")):
            with pytest.raises(BrazeError, match='runner="pooling"'):
                call()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"runner": "generate"}, "bert"),
        ({"tensor_parallel_size": 2}, "one process"),
        ({"max_model_len": 1301}, "limit is 1300"),
        ({"pooler_config": {"pooling_type": "ALL"}}, "pooling_type is 'ALL'"),
    ],
)
def test_bad_options(bert_folder, options, message):
    with pytest.raises(BrazeError, match=message):
        load(bert_folder, **options)


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config.json", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("config.json", {"is_decoder": True}, "is_decoder"),
        ("config.json", {"auto_map": {"AutoModel": "own.Model"}}, "its own code"),
        ("config.json", {"model_type": "mpnet"}, "'mpnet'.*bert, roberta"),
        ("config.json", {"model_type": "llama", "architectures": ["LlamaBiModel"]}, "LlamaBiModel"),
        (
            "sentence_bert_config.json",
            {"processing_kwargs": {"chat_template": {"max_length": 9}}},
            "max_length",
        ),
        ("config.json", {"num_hidden_layers": 3}, r"encoder\.layer\.2"),
        ("sentence_bert_config.json", {"query_length": 32}, "query_length"),
        ("sentence_bert_config.json", {"config_args": {"num_hidden_layers": 1}}, "num_hidden"),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "fill-mask"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "median"),
    ],
)
def test_settings_that_cannot_be_honoured(tmp_path, bert_folder, file, changes, message):
    folder = shutil.copytree(bert_folder, tmp_path / "copy")
    edit_json(folder / file, **changes)
    with pytest.raises(ModelError, match=message):
        load(folder)


@pytest.mark.parametrize(
    ("module", "config", "message"),
    [
        ({"type": "custom.Normalize"}, {}, r"custom\.Normalize"),
        ({"path": "../other"}, {}, "outside the model's folder"),
        ({"path": None}, {}, "not a list of modules"),
        ({}, {"in_features": 5}, f"the {WIDTH} values"),
        ({}, {"activation_function": "mine.Tanh"}, r"mine\.Tanh"),
        ({}, {}, "never loads pickled"),
    ],
)
def test_modules_that_cannot_be_run(tmp_path, bert_folder, module, config, message):
    folder = shutil.copytree(bert_folder, tmp_path / "copy")
    listed = json.loads((folder / "modules.json").read_text())
    listed[2] |= {"type": "sentence_transformers.models.Dense", "path": "dense"} | module
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "dense").mkdir()
    (folder / "dense" / "pytorch_model.bin").touch()
    fields = {"in_features": WIDTH, "out_features": 8} | config
    (folder / "dense" / "config.json").write_text(json.dumps(fields))
    with pytest.raises(BrazeError, match=message):
        load(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"id2label": {"0": "no", "1": "yes"}}, "2 labels"), ({"type_vocab_size": 1}, "two types")],
)
def test_classifiers_that_cannot_rerank(tmp_path, reranker_folder, changes, message):
    folder = shutil.copytree(reranker_folder, tmp_path / "copy")
    edit_json(folder / "config.json", **changes)
    with pytest.raises(ModelError, match=message):
        load(folder)
