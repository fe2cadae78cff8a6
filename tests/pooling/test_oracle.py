"""Results equal those of sentence-transformers."""

import json
import shutil

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer import modules

from braze import LLM, PoolingParams
from braze.errors import BrazeWarning, ModelError
from tests.llm.checkpoints import edit_json
from tests.pooling.models import (
    TEXTS,
    WIDTH,
    embed,
    load,
    score,
    text_of,
    write_old_layout,
    write_transformer,
)

CLOSE = {"atol": 5e-5, "rtol": 1e-4}
DECODER_CLOSE = {"atol": 1e-2}  # Its keys and values are float16.
PROMPTS = {"query": "the work: ", "document": "copy of "}
PAIRS = [(query, document) for query in TEXTS[1:8:2] for document in TEXTS]
TEMPLATE = (
    "<s>{% for message in messages %}[{{ message.role }}]{{ message.content }}{% endfor %}[end]"
    "{% if add_generation_prompt %}[answer]{% endif %}"
)


def assert_embeds_alike(folder, texts=TEXTS, tolerance=CLOSE):
    oracle = SentenceTransformer(str(folder), device="cpu")
    with load(folder) as llm:
        assert_allclose(embed(llm, texts), oracle.encode(texts), **tolerance)


def assert_scores_alike(folder, tolerance=CLOSE):
    oracle = CrossEncoder(str(folder), device="cpu")
    with load(folder) as llm:
        assert_allclose(score(llm, *zip(*PAIRS, strict=True)), oracle.predict(PAIRS), **tolerance)


def test_texts_longer_than_a_step_and_than_the_model(bert_folder, decoder_folder):
    texts = [text_of(words) for words in (2, 130, 600, 680, 20_000)] + [" " * 30_000 + "work"]
    assert_embeds_alike(bert_folder, texts)
    assert_embeds_alike(decoder_folder, texts, {"atol": 1e-3})


@pytest.mark.parametrize(
    ("model_type", "pooling", "settings"),
    [
        ("bert", ["cls_token"], {"max_seq_length": 20}),
        ("roberta", ["lasttoken", "max_tokens", "mean_sqrt_len_tokens"], {"do_lower_case": True}),
        ("xlm-roberta", ["weightedmean_tokens", "cls_token", "mean_tokens"], {}),
    ],
)
def test_old_layout(tmp_path, model_type, pooling, settings):
    folder = write_old_layout(write_transformer(tmp_path, model_type), pooling, **settings)
    assert_embeds_alike(folder)


def test_new_layout_with_every_module_and_prompts(tmp_path):
    base = write_transformer(tmp_path / "base", "bert", hidden_act="relu")
    parts = [
        modules.Transformer(str(base), max_seq_length=40),
        modules.Pooling(WIDTH, ("weightedmean", "cls", "mean"), include_prompt=False),
        modules.Dense(3 * WIDTH, 50, use_residual=True),
        modules.Dropout(),
        modules.Normalize(),
        modules.Dense(50, 50, bias=False, activation_function=torch.nn.GELU(), use_residual=True),
        modules.LayerNorm(50),
        modules.Normalize(),
    ]
    options = {"default_prompt_name": "document", "truncate_dim": 30, "similarity_fn_name": "dot"}
    oracle = SentenceTransformer(modules=parts, prompts=PROMPTS, device="cpu", **options)
    oracle.save(str(tmp_path / "saved"), create_model_card=False)
    with load(tmp_path / "saved") as llm:
        assert_allclose(embed(llm, TEXTS), oracle.encode(TEXTS), **CLOSE)
        queries = oracle.encode(TEXTS, prompt_name="query")
        assert_allclose(embed(llm, TEXTS, prompt_name="query"), queries, **CLOSE)
        expected = oracle.encode(TEXTS, truncate_dim=7, normalize_embeddings=True)
        short = embed(llm, TEXTS, pooling_params=PoolingParams(dimensions=7))
        assert_allclose(short, expected, **CLOSE)
        expected = oracle.similarity(queries[2], oracle.encode_document(TEXTS))[0]
        assert_allclose(score(llm, TEXTS[2], TEXTS), expected, **CLOSE)


@pytest.mark.parametrize("mode", ["lasttoken", "mean"])
def test_decoder_through_its_chat_template(tmp_path, mode):
    base = write_transformer(tmp_path / "base", "qwen3", chat_template=TEMPLATE)
    parts = [modules.Transformer(str(base)), modules.Pooling(WIDTH, mode)]
    saved = SentenceTransformer(modules=parts, prompts=PROMPTS, default_prompt_name="query")
    saved.save(str(tmp_path / "saved"), create_model_card=False)
    # In a chat, Braze keeps a text's own "</s>" as text.
    assert_embeds_alike(tmp_path / "saved", [x for x in TEXTS if "</s>" not in x], DECODER_CLOSE)


def test_rerankers(tmp_path, reranker_folder):
    assert_scores_alike(reranker_folder)
    kind = "AutoModelForSequenceClassification"
    identity = {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}
    assert_scores_alike(write_transformer(tmp_path / "xlm", "xlm-roberta", kind, **identity))
    assert_scores_alike(write_transformer(tmp_path / "qwen", "qwen3", kind), DECODER_CLOSE)
    saved = CrossEncoder(str(reranker_folder), max_length=21, activation_fn=torch.nn.Tanh())
    saved.prompts, saved.default_prompt_name = PROMPTS, "query"
    saved.save(str(tmp_path / "saved"), create_model_card=False)
    assert_scores_alike(tmp_path / "saved")


def test_reranker_that_answers_yes_or_no(tmp_path):
    base = write_transformer(tmp_path / "base", "qwen3", "AutoModelForCausalLM", TEMPLATE)
    options = {"processing_kwargs": {"chat_template": {"add_generation_prompt": True}}}
    transformer = modules.Transformer(str(base), transformer_task="text-generation", **options)
    oracle = CrossEncoder(modules=[transformer, LogitScore(7, 90)], device="cpu")
    oracle.save(str(tmp_path / "saved"), create_model_card=False)
    with load(tmp_path / "saved") as llm:
        expected = oracle.predict([(TEXTS[1], each) for each in TEXTS[:7]])
        assert_allclose(score(llm, TEXTS[1], TEXTS[:7]), expected, **DECODER_CLOSE)
    (tmp_path / "saved" / "chat_template.jinja").write_text("{{ messages[0].content }}")
    with pytest.raises(ModelError, match="role document"):
        load(tmp_path / "saved")


def test_a_checkpoint_with_old_names_another_head_and_no_modules(tmp_path):
    folder = write_transformer(tmp_path, "bert", "AutoModelForMaskedLM")
    tensors = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): each
        for name, each in load_file(folder / "model.safetensors").items()
    }
    tensors["bert.embeddings.position_ids"] = torch.arange(64)[None]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    with pytest.warns(BrazeWarning, match="mean of its tokens") as warned:
        assert_embeds_alike(folder)
    assert not [each for each in warned if "unused" in str(each.message)]


def test_a_generating_model_can_be_asked_to_pool(tmp_path):
    folder = write_transformer(tmp_path, "llama", "AutoModelForCausalLM")
    expected = SentenceTransformer(str(folder), device="cpu").encode(TEXTS)
    chosen = {"pooling_type": "LAST", "use_activation": False}
    with load(folder, runner="pooling", pooler_config=chosen) as llm:
        assert_allclose(embed(llm, TEXTS), expected, **DECODER_CLOSE)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("bert", {"do_lower_case": False, "strip_accents": True, "tokenize_chinese_chars": False}),
        ("bert", {"truncation_side": "left", "tokenizer_class": "PreTrainedTokenizerFast"}),
        ("roberta", {"add_prefix_space": True}),
        ("xlm-roberta", {}),
    ],
)
def test_tokenizer_config_wins_as_in_transformers(tmp_path, model_type, settings):
    folder = write_transformer(tmp_path, model_type, "AutoModelForSequenceClassification")
    edit_json(folder / "tokenizer_config.json", **settings)
    if model_type == "xlm-roberta":  # As transformers 4 wrote it.
        steps = json.loads((folder / "tokenizer.json").read_text())["pre_tokenizer"]
        edit_json(folder / "tokenizer.json", pre_tokenizer=steps["pretokenizers"][-1])
    assert_scores_alike(folder)


def test_a_bare_decoder_that_calls_itself_causal(tmp_path, decoder_folder, decoder):
    """Qwen3-Embedding's config does."""
    folder = shutil.copytree(decoder_folder, tmp_path / "copy")
    edit_json(folder / "config.json", architectures=["MistralForCausalLM"])
    with load(folder) as llm:
        assert np.array_equal(embed(llm, TEXTS), embed(decoder, TEXTS))


@pytest.mark.model
def test_real_model_with_default_settings():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    texts = [*TEXTS, "A quick brown fox jumps over the lazy dog.", text_of(400)]
    expected = SentenceTransformer(name, device="cpu").encode(texts)
    with LLM(name, device="cpu") as llm:
        assert (embed(llm, texts) * expected).sum(1).min() > 0.999
