"""Models that run through transformers. `make sweep` covers every type; these are its kinds."""

import sys
import warnings
from contextlib import contextmanager

import pytest
import torch

from braze import LLM, LoRARequest, SamplingParams, runtime
from braze.errors import ArgumentError, BrazeError, BrazeWarning, ModelError, OutOfMemoryError
from tests.llm.checkpoints import (
    edit_json,
    load_oracle,
    mean_kl,
    oracle_logits,
    prompt_of,
    random_tokens,
    write_checkpoint,
)
from tests.llm.gguf_files import small_llama
from tests.llm.small_models import TOLERANCE, expected_logits, largest_error, write_small_model

OPTIONS = {"model_impl": "transformers", "quantization": "none", "device": "cpu"}
PAST_THE_PROBE = 100


@contextmanager
def saying(message):
    """Braze must warn of that, or with None of nothing."""
    quiet = warnings.catch_warnings(action="error", category=BrazeWarning)
    with quiet if message is None else pytest.warns(BrazeWarning, match=message):
        yield


def error_in_chunks(llm, oracle, monkeypatch):
    tokens = random_tokens(PAST_THE_PROBE + 40)
    monkeypatch.setattr(llm.engine.scheduler.pace, "tokens", lambda *_: 64)
    expected = expected_logits(oracle, tokens, half_keys=False)
    return ((llm.logits(tokens) - expected).std(dim=1) / expected.std(dim=1)).max()


@pytest.mark.parametrize(
    ("model_type", "warning"),
    [
        ("gpt2", None),  # transposed weights, and a table of positions
        ("olmoe", None),  # experts that are stacked as they load
        ("gpt_oss", None),  # sinks, and experts with a formula of their own
        ("bloom", "own cache"),  # ALiBi
        ("bamba", "own cache"),  # a state space
    ],
)
def test_logits_match_transformers(tmp_path, model_type, warning):
    oracle = write_small_model(tmp_path, model_type)
    with saying(warning):
        llm = LLM(tmp_path, kv_cache_tokens=128, **OPTIONS)
    assert largest_error(llm, oracle, half_keys=warning is None) < TOLERANCE
    assert llm.engine.stats().preemptions


@pytest.mark.parametrize(
    ("model_type", "changes", "warning"),
    [
        ("gemma2", {"sliding_window": PAST_THE_PROBE, "attn_logit_softcapping": 0.5}, None),
        ("llama4_text", {"attention_chunk_size": PAST_THE_PROBE}, "neither causal nor"),
        (
            "llama4_text",
            {"attention_chunk_size": 2000, "floor_scale": PAST_THE_PROBE, "attn_scale": 2.0},
            "length of its cache",
        ),
    ],
)
def test_what_begins_past_the_probe(tmp_path, monkeypatch, model_type, changes, warning):
    oracle = write_small_model(tmp_path, model_type, **changes)
    with saying(warning):
        llm = LLM(tmp_path, **OPTIONS)
    assert error_in_chunks(llm, oracle, monkeypatch) < 0.01


def test_the_context_ends_where_rotary_angles_change_for_all_tokens(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [1.1] * 8}
    rope |= {"factor": 12.8, "original_max_position_embeddings": PAST_THE_PROBE}
    write_checkpoint(tmp_path, rope_scaling=rope)
    with saying(f"past {PAST_THE_PROBE} tokens|no launch graph"):
        assert LLM(tmp_path, **OPTIONS).max_model_len == PAST_THE_PROBE
    with pytest.raises(ArgumentError, match="encoded anew"):
        LLM(tmp_path, max_model_len=PAST_THE_PROBE + 1, **OPTIONS)


def test_quantised_decoding_replays_a_graph_with_the_bits_of_the_models_code(folder, oracle):
    llm = LLM(folder, model_impl="transformers", device="cpu", enable_prefix_caching=False)
    tokens, compiled = random_tokens(70), runtime.compile_count()
    assert llm.quantization == "int8"
    assert 1e-7 < mean_kl(oracle_logits(oracle, tokens), llm.logits(tokens)) < 0.004

    prompts = [prompt_of(count, seed=count) for count in (1, 40, 7)]
    params = SamplingParams(max_tokens=8, seed=0, ignore_eos=True, logprobs=1)
    together = llm.generate(prompts, params)
    assert together == [llm.generate(each, params)[0] for each in prompts]
    modules = []
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda x, _: modules.append(x)):
        llm.generate(prompts[0], params)
    assert not modules
    assert runtime.compile_count() == compiled
    with pytest.raises(ArgumentError, match="native family takes LoRA"):
        llm.generate("a", lora_request=LoRARequest("any", 1, folder))


def test_auto_takes_transformers_for_what_the_native_family_lacks(tmp_path):
    write_checkpoint(tmp_path, hidden_act="mish")
    with pytest.raises(ModelError, match="hidden_act is 'mish'"):
        LLM(tmp_path, model_impl="braze")
    with saying("hidden_act is 'mish'.*in transformers"):
        llm = LLM(tmp_path, quantization="none", device="cpu")
    expected = oracle_logits(load_oracle(tmp_path), [5, 6, 7])
    torch.testing.assert_close(llm.logits([5, 6, 7]), expected, atol=0.01, rtol=0)


@pytest.mark.parametrize(
    ("model_type", "field", "value"),
    [("deepseek_v3", "scoring_func", "softmax"), ("gemma3_text", "attn_logit_softcapping", 1.0)],
)
def test_auto_refuses_a_field_that_transformers_would_ignore(tmp_path, model_type, field, value):
    write_small_model(tmp_path, model_type)
    edit_json(tmp_path / "config.json", **{field: value})
    with pytest.raises(ModelError, match=f"{field} is"):
        LLM(tmp_path)


def test_a_cache_that_miscounts_positions_after_padding_is_refused(tmp_path):
    write_small_model(tmp_path, "roberta")
    with pytest.raises(ModelError, match="does not give the logits"):
        LLM(tmp_path, **OPTIONS)


REMOTE = """
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM

Path({mark!r}).touch()

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.model.embed_tokens.register_forward_hook(lambda module, args, x: {formula})
"""


@pytest.fixture
def remote(tmp_path, monkeypatch):
    """Writes a model whose own code applies a formula to the embeddings `x`."""
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", tmp_path / "modules")
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(formula):
        names = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
        fields = {"model_type": "own", "architectures": ["OwnForCausalLM"], "auto_map": names}
        folder = write_checkpoint(tmp_path / "model", **fields)
        (folder / "own.py").write_text(REMOTE.format(mark=str(tmp_path / "ran"), formula=formula))
        return folder

    return write


def test_remote_code_runs_only_if_it_is_trusted(tmp_path, remote, oracle):
    folder = remote("x.new_tensor(x.tolist()).abs()")
    with pytest.raises(ModelError, match="never run without trust_remote_code"):
        LLM(folder)
    assert not (tmp_path / "ran").exists()
    with saying("no launch graph.*reads the values"):
        llm = LLM(folder, trust_remote_code=True, **OPTIONS)
    embeddings = oracle.model.embed_tokens(torch.tensor([[5, 6, 7]])).abs()
    expected = oracle(inputs_embeds=embeddings).logits[0]
    torch.testing.assert_close(llm.logits([5, 6, 7]), expected, atol=0.01, rtol=0)


@pytest.mark.parametrize(
    ("formula", "reason"),
    [
        ("x + x.cumsum(1) / 100", "does not give the logits"),
        ("x + x.mean(1, keepdim=True) / 10", "attend to later ones"),
    ],
)
def test_code_that_mixes_tokens_past_any_cache_is_refused(remote, formula, reason):
    with pytest.raises(ModelError, match=reason):
        LLM(remote(formula), trust_remote_code=True, model_impl="transformers", device="cpu")


@pytest.mark.parametrize(
    ("changes", "options", "reason"),
    [
        ({}, {"tensor_parallel_size": 2}, "several ranks"),
        ({}, {"model_impl": "vllm"}, "choose from auto, braze, transformers"),
        ({}, {"trust_remote_code": "no"}, "True or False"),
        ({"quantization_config": {"quant_method": "fp8"}}, {}, "already quantised"),
        ({"model_type": "t5"}, {}, "encoder-decoder"),
        ({"architectures": ["BitForCausalLM"]}, {}, "has no language model"),
        ({"num_hidden_layers": 3}, {}, "calls for model.layers.2"),
        ({"intermediate_size": 100}, {}, r"has shape \[96, 168\]"),
    ],
)
def test_a_refusal_names_its_reason(tmp_path, changes, options, reason):
    edit_json(write_checkpoint(tmp_path) / "config.json", **changes)
    with pytest.raises(BrazeError, match=reason):
        LLM(tmp_path, **OPTIONS | options)


def test_gguf_little_memory_and_an_absent_extra_are_refused(tmp_path, folder, monkeypatch):
    small_llama().write(tmp_path / "model.gguf")
    with pytest.raises(ModelError, match="GGUF file needs a native family"):
        LLM(tmp_path, **OPTIONS)
    monkeypatch.setattr("braze.llm.layers.loader.free_bytes", lambda _: 500_000)
    with pytest.raises(OutOfMemoryError, match=r"0\.5 MB free"):
        LLM(folder, **OPTIONS)
    monkeypatch.delitem(sys.modules, "braze.llm.engine.transformers_loader")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ModelError, match=r"\.\[transformers\]"):
        LLM(folder, **OPTIONS)
