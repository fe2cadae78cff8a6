"""The forms in which families are published. tests/distributed has the test that each passes."""

import json
import warnings

import pytest
import torch

from braze import LLM, SamplingParams, runtime
from braze.errors import ModelError
from braze.llm import models
from braze.llm.sources.source import Folder
from tests.llm.checkpoints import edit_json, mean_kl, oracle_logits, prompt_of, random_tokens
from tests.llm.families import WINDOW, write_family

TOKENS = random_tokens(7 * WINDOW)


def check(folder, oracle, dictate):
    expected, prompt = oracle_logits(oracle, TOKENS), WINDOW - 3
    with warnings.catch_warnings(action="error"), LLM(folder, quantization="none") as llm:
        prefill = llm.logits(TOKENS)
        _, decode = dictate(llm, TOKENS[:prompt], TOKENS[prompt:])
    # The KV cache is half precision.
    torch.testing.assert_close(prefill.cpu(), expected, atol=0.01, rtol=0)
    torch.testing.assert_close(decode.cpu(), expected[prompt - 1 : -1], atol=0.01, rtol=0)


@pytest.mark.parametrize("name", ["mixtral", "granitemoe", "gemma3, multimodal", "qwen2_vl"])
def test_weights_under_the_names_that_transformers_holds_them_by(tmp_path, dictate, name):
    check(tmp_path, write_family(tmp_path, name, save_original_format=False), dictate)


def test_gemmas_older_config(tmp_path, dictate):
    oracle = write_family(tmp_path, "gemma3")
    scaling = {"rope_type": "linear", "factor": 8.0}
    older = {"rope_theta": 900, "rope_local_base_freq": 70, "rope_scaling": scaling}
    older |= {"rope_parameters": None, "layer_types": None, "sliding_window_pattern": 2}
    edit_json(tmp_path / "config.json", **older)
    check(tmp_path, oracle, dictate)


def test_qwen2_vls_older_config(tmp_path, dictate):
    oracle, path = write_family(tmp_path, "qwen2_vl"), tmp_path / "config.json"
    fields = json.loads(path.read_text())
    fields = fields.pop("text_config") | fields
    del fields["rope_parameters"], fields["layer_types"]
    scaling = {"type": "mrope", "mrope_section": [2, 3, 3]}
    path.write_text(json.dumps(fields | {"rope_theta": 500.0, "rope_scaling": scaling}))
    check(tmp_path, oracle, dictate)


def test_a_null_window_is_not_the_default_one(tmp_path):
    write_family(tmp_path, "mistral, no window")
    assert models.read_config(Folder(tmp_path))[1].window(0) is None
    fields = json.loads((tmp_path / "config.json").read_text())
    del fields["sliding_window"]
    (tmp_path / "config.json").write_text(json.dumps(fields))
    assert models.read_config(Folder(tmp_path))[1].window(0) == 4096


def test_a_quantized_mixture_is_close_and_compiles_nothing_late(tmp_path):
    expected = oracle_logits(write_family(tmp_path, "granitemoe"), TOKENS)
    with LLM(tmp_path, quantization="int8") as llm:
        compiled = runtime.compile_count()
        assert 1e-7 < mean_kl(expected, llm.logits(TOKENS).cpu()) < 0.002
        llm.generate([prompt_of(count) for count in (1, 7, 600)], SamplingParams(max_tokens=3))
        assert runtime.compile_count() == compiled


@pytest.mark.parametrize("name", ["qwen3_moe", "gemma3"])
def test_alone_equals_batched_to_the_bit(tmp_path, name):
    write_family(tmp_path, name)
    prompts = [prompt_of(count, seed=count) for count in (1, 530, 33, 300)]
    params = SamplingParams(max_tokens=6, seed=0, ignore_eos=True, logprobs=1)
    with LLM(tmp_path, quantization="none", device="cpu", enable_prefix_caching=False) as llm:
        assert llm.generate(prompts, params) == [llm.generate(one, params)[0] for one in prompts]


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("mixtral", {"num_experts_per_tok": 6}, "at most the 5 experts"),
        ("mixtral", {"num_local_experts": 6}, r"gate.weight has shape \[5, 96\]"),
        ("qwen2", {"layer_types": ["full_attention"]}, "layer_types lists 1 layers"),
        ("gemma3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping is 30"),
        ("qwen2_vl", {"rope_scaling": {"mrope_section": [1, 1, 1]}}, "must be in text_config"),
        ("qwen2_vl", {"vision_config": {"depth": "deep"}}, "vision setting"),
    ],
)
def test_a_bad_config(tmp_path, name, changes, message):
    write_family(tmp_path, name)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(ModelError, match=message):
        LLM(tmp_path, quantization="none", model_impl="braze")
