"""Every form of checkpoint against transformers, through prefill and through decode."""

import pytest
import torch

from braze import LLM, SamplingParams, runtime, settings
from tests.llm.checkpoints import (
    load_oracle,
    mean_kl,
    oracle_logits,
    prompt_of,
    random_tokens,
    write_checkpoint,
)

SCALED = {"factor": 4.0, "original_max_position_embeddings": 320}
FORMS = {
    "plain": {},
    "tied, sharded, bfloat16": {"tie_word_embeddings": True, "shards": 3, "dtype": torch.bfloat16},
    "biases": {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu_pytorch_tanh"},
    "own head size": {"head_dim": 24, "num_key_value_heads": 6},
    "linear rope": {"rope_scaling": {"type": "linear", "factor": 3.0}},
    "llama3 rope": {
        "rope_scaling": {
            "rope_type": "llama3",
            "low_freq_factor": 2.0,
            "high_freq_factor": 9.0,
            **SCALED,
        }
    },
    "yarn": {"rope_parameters": {"rope_type": "yarn", "rope_theta": 900.0, **SCALED}},
    "yarn with options": {
        "rope_scaling": {
            "rope_type": "yarn",
            "beta_fast": 12,
            "beta_slow": 2,
            "truncate": False,
            "mscale": 2.0,
            "mscale_all_dim": 0.5,
            **SCALED,
        }
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_logits_match_transformers(tmp_path, dictate, form):
    folder = write_checkpoint(tmp_path, **FORMS[form])
    tokens = random_tokens(70)
    expected = oracle_logits(load_oracle(folder), tokens)
    with LLM(folder, quantization="none") as llm:
        prefill = llm.logits(tokens)
        _, decode = dictate(llm, tokens[:30], tokens[30:])
    # The KV cache is half precision.
    torch.testing.assert_close(prefill.cpu(), expected, atol=0.03, rtol=0)
    torch.testing.assert_close(decode.cpu(), expected[29:-1], atol=0.03, rtol=0)


def test_a_prompt_of_several_chunks(llm, oracle, dictate):
    tokens = random_tokens(1030)
    expected = oracle_logits(oracle, tokens)
    assert mean_kl(expected, llm.logits(tokens)) < 1e-5
    # 1025 leaves a last chunk of one token.
    _, decode = dictate(llm, tokens[:1025], tokens[1025:])
    assert mean_kl(expected[1024:-1], decode) < 1e-5


@pytest.mark.parametrize(("quantization", "limit"), [("int8", 0.02), ("int4", 0.5)])
def test_quantized_models_are_small_close_and_compile_nothing_late(
    folder, llm, oracle, quantization, limit
):
    tokens = random_tokens(100)
    with LLM(folder, quantization=quantization) as small:
        compiled = runtime.compile_count()
        kl = mean_kl(oracle_logits(oracle, tokens), small.logits(tokens).cpu())
        params = SamplingParams(max_tokens=3, top_p=0.9, top_k=5, presence_penalty=1, logprobs=2)
        small.generate([prompt_of(count) for count in (1, 7, 600, 2, 33)], params)
        assert runtime.compile_count() == compiled
    assert 1e-5 < kl < limit
    assert small.weight_bytes < llm.weight_bytes / 2


def test_an_llm_keeps_the_settings_that_it_was_made_with(folder, llm):
    with settings.override(quantization="none", backend="reference"):
        made = LLM(folder)
    assert made.quantization == "none"
    with settings.override(backend="absent"):
        logits = made.logits([1, 2, 3])
    torch.testing.assert_close(logits.cpu(), llm.logits([1, 2, 3]), atol=0.01, rtol=0)
