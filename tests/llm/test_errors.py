"""Bad checkpoints and bad requests get an error that names the cause."""

import codecs

import pytest
import torch
from safetensors.torch import load_file, save_file

from braze import LLM, BrazeError, SamplingParams
from braze.errors import BrazeWarning, MissingFileError, ModelError, OutOfMemoryError, StateError
from braze.llm.models import read_config
from braze.llm.sources.source import Folder
from tests.llm.checkpoints import edit_json, prompt_of, write_checkpoint


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba", "architectures": ["MambaForCausalLM"]}, "architecture.*Mamba"),
        ({"architectures": ["LlamaForTokenClassification"]}, "TokenClassification"),
        ({"model_type": "own", "auto_map": {"AutoModel": "own.Model"}}, "no native family"),
        ({"rope_scaling": {"rope_type": "dynamic"}}, "rope_type is 'dynamic'"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "needs a factor"),
        ({"rope_scaling": {"factor": 2.0}}, "no rope_type"),
        ({"text_config": 5}, "must be an object"),
        ({"quantization_config": {"quant_method": "hqq"}}, r"quantised \(hqq\)"),
        ({"hidden_act": "mish"}, "hidden_act is 'mish'"),
        ({"hidden_size": None}, "hidden_size: Field required"),
        ({"num_attention_heads": 0}, "num_attention_heads is 0"),
        ({"num_key_value_heads": 4}, "multiple of num_key_value_heads"),
        ({"intermediate_size": 100}, r"gate_proj.weight has shape \[168, 96\].*\[100, 96\]"),
        ({"num_hidden_layers": 3}, "calls for model.layers.2"),
        ({"eos_token_id": "two"}, "eos_token_id"),
    ],
)
def test_a_bad_config(tmp_path, changes, message):
    edit_json(write_checkpoint(tmp_path) / "config.json", **changes)
    with pytest.raises(ModelError, match=message):
        LLM(tmp_path, model_impl="braze")


def test_weights_that_the_config_leaves_out_are_named(tmp_path):
    edit_json(write_checkpoint(tmp_path, mlp_bias=True) / "config.json", mlp_bias=False)
    with pytest.warns(BrazeWarning, match=r"6 tensors.*down_proj.bias"):
        LLM(tmp_path, quantization="none")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(tmp_path, folder, encoding):
    text = (folder / "config.json").read_text().replace("\n", "\r\n")
    (tmp_path / "config.json").write_bytes(codecs.encode(text, encoding))
    assert read_config(Folder(tmp_path)) == read_config(Folder(folder))


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model-1.safetensors"])
def test_a_truncated_or_missing_file(tmp_path, name):
    path = write_checkpoint(tmp_path, shards=2) / name
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ModelError, match=name):
        LLM(tmp_path)
    path.unlink()
    with pytest.raises(MissingFileError, match=f"{name} is missing"):
        LLM(tmp_path)


def test_pickled_weights_are_never_loaded(tmp_path):
    path = write_checkpoint(tmp_path) / "model.safetensors"
    torch.save(load_file(path), tmp_path / "pytorch_model.bin")
    path.unlink()
    with pytest.raises(MissingFileError, match="never loads pickled weights"):
        LLM(tmp_path)


def test_integer_weights(tmp_path):
    with pytest.raises(ModelError, match="stored as I8"):
        LLM(write_checkpoint(tmp_path, dtype=torch.int8))


def test_an_index_stays_inside_its_folder(tmp_path):
    index = write_checkpoint(tmp_path, shards=2) / "model.safetensors.index.json"
    edit_json(index, weight_map={"model.norm.weight": "../other.safetensors"})
    with pytest.raises(ModelError, match="not a file beside it"):
        LLM(tmp_path)


def test_a_stray_file_beside_the_shards_is_ignored(tmp_path, llm):
    write_checkpoint(tmp_path, shards=2)
    save_file({"model.norm.weight": torch.zeros(96)}, tmp_path / "stray.safetensors")
    assert LLM(tmp_path, quantization="none", device="cpu").logits([5]).equal(llm.logits([5]))


def test_a_path_that_is_no_folder(tmp_path, folder):
    with pytest.raises(MissingFileError, match="no model folder"):
        LLM(str(tmp_path / "absent"))
    with pytest.raises(MissingFileError, match="give the folder"):
        LLM(folder / "model.safetensors")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantization": "int3"}, "int3.*int8, int4, none"),
        ({"device": "cuda:99"}, "cuda:99.*cpu"),
        ({"max_model_len": 0}, "max_model_len must be at least 1"),
        ({"max_model_len": 5000}, "limit is 1280"),
        ({"kv_cache_tokens": "many"}, "kv_cache_tokens must be an integer"),
        ({"kv_cache_tokens": 64, "max_model_len": 100}, "at least max_model_len"),
        ({"kv_cache_tokens": 10**13}, "KV cache.*needs.*MB.*free"),
    ],
)
def test_a_bad_argument(folder, options, message):
    with pytest.raises(BrazeError, match=message):
        LLM(folder, **options)


def test_a_model_larger_than_free_memory_is_refused_unread(folder, monkeypatch):
    monkeypatch.setattr("braze.llm.layers.loader.free_bytes", lambda _: 500_000)
    monkeypatch.delattr("braze.llm.sources.safetensors.SafetensorsCheckpoint.read")
    with pytest.raises(OutOfMemoryError, match=r"needs 0\.9 MB.*0\.5 MB free"):
        LLM(folder, quantization="none")


def test_little_memory_shortens_the_context_with_a_warning(folder, monkeypatch):
    monkeypatch.setattr("braze.llm.cache.sizing.free_bytes", lambda _: 2 * 256 * 64)
    with pytest.warns(BrazeWarning, match="context to 64 tokens"):
        assert LLM(folder, quantization="none").max_model_len == 64


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "empty"),
        ({"prompt_token_ids": []}, "empty"),
        ({"prompt_token_ids": [1, 261]}, "261.*outside the vocabulary"),
        ({"prompt_token_ids": [-1]}, "-1.*outside the vocabulary"),
        ({"prompt_token_ids": [1.5]}, "list of integers"),
        ({"prompt_token_ids": [True, False]}, "list of integers"),
        ({"prompt_token_ids": torch.tensor([True])}, "list of integers"),
        ({"prompt": "a", "images": []}, "a prompt is a string"),
        (prompt_of(1280), "1280 tokens.*holds 1280"),
        ("\ud800", "not valid Unicode"),
        (None, "a prompt is a string"),
    ],
    ids=range(11),
)
def test_a_bad_prompt_starts_nothing(llm, prompt, message):
    queued = llm.engine.queued
    with pytest.raises(BrazeError, match=message):
        llm.generate(["fine", prompt])
    with pytest.raises(BrazeError, match=message):
        llm.stream(prompt)
    assert llm.engine.queued == queued


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.generate("a", {"n": 1}), "expected SamplingParams"),
        (lambda llm: llm.generate("a", [SamplingParams()] * 2), "2 SamplingParams.*1 prompts"),
        (lambda llm: llm.generate("a", SamplingParams(stop_token_ids=[999])), "stop_token_ids"),
        (lambda llm: llm.stream("a", SamplingParams(n=2)), "n is 2"),
        (lambda llm: llm.chat([]), "conversation is empty"),
        (lambda llm: llm.chat("Hi"), "list of messages"),
        (lambda llm: llm.chat([{"role": "user"}]), "'content'"),
        (lambda llm: llm.logits([0] * 1281), "1281 tokens"),
    ],
)
def test_a_bad_call(llm, call, message):
    with pytest.raises(BrazeError, match=message):
        call(llm)


def test_use_after_close(folder):
    with LLM(folder, quantization="none") as llm:
        stream = llm.stream("a", SamplingParams(max_tokens=99, ignore_eos=True))
        next(stream)
    with pytest.raises(StateError, match="closed"):
        llm.generate("a")
    with pytest.raises(StateError, match="closed"):
        list(stream)


@pytest.mark.parametrize("name", ["a" * 5000, "~nobody-by-this-name/model"], ids=["long", "user"])
def test_a_path_that_the_system_refuses(name):
    with pytest.raises(MissingFileError, match="cannot be read"):
        LLM(name)


def test_bytes_are_not_a_list_of_prompts(tmp_path):
    with LLM(write_checkpoint(tmp_path), device="cpu") as llm:
        with pytest.raises(BrazeError, match="a prompt is a string"):
            llm.generate(b"")
