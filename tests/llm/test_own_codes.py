"""A quantised file runs with its own codes, against transformers on the floats they stand for."""

import pytest
import torch

from braze import LLM, SamplingParams
from braze.errors import ArgumentError, BrazeWarning, OutOfMemoryError
from braze.llm.layers import loader
from tests.llm.checkpoints import load_oracle, oracle_logits
from tests.llm.coded import (
    ACT_ORDER,
    K_QUANTS,
    TOKENS,
    Coded,
    coded_llm,
    coded_logits,
    relative_error,
    write_coded,
    write_mixture,
)

pytestmark = pytest.mark.filterwarnings("error::braze.errors.BrazeWarning")
INPUT_ROUNDING = 0.04


@pytest.fixture(scope="module")
def k_quants(tmp_path_factory):
    return write_coded(tmp_path_factory.mktemp("coded"), K_QUANTS, attention_bias=True)


def error(folder, **options):
    return relative_error(coded_logits(folder, options), oracle_logits(load_oracle(folder), TOKENS))


def test_parts_of_different_types_keep_their_codes(k_quants):
    assert error(k_quants) < INPUT_ROUNDING
    codes = Coded(k_quants, stacks=False).codes
    del codes["model.embed_tokens.weight"]
    with coded_llm(k_quants) as llm:
        assert llm.quantization == "coded"
        assert llm.weight_bytes == pytest.approx(sum(x.nbytes for x in codes.values()), rel=0.05)
        # Decode steps are replayed from a launch graph.
        params = SamplingParams(max_tokens=6, temperature=0, ignore_eos=True)
        tokens = list(llm.generate({"prompt_token_ids": TOKENS}, params)[0].outputs[0].token_ids)
        assert llm.logits(TOKENS + tokens)[-7:-1].argmax(1).tolist() == tokens


def test_each_matrix_may_have_its_own_activation_order(tmp_path):
    assert error(write_coded(tmp_path, ACT_ORDER, mlp_bias=True)) < INPUT_ROUNDING


def test_a_tied_table_of_codes_is_the_head_too(tmp_path):
    assert error(write_coded(tmp_path, K_QUANTS, tie_word_embeddings=True)) < INPUT_ROUNDING


def test_none_widens_the_codes(k_quants):
    assert error(k_quants, quantization="none") < 2e-3  # The KV cache is float16.


@pytest.mark.parametrize("format", ["int8", "int4"])
def test_codes_are_not_quantised_again(k_quants, format):
    with pytest.raises(ArgumentError, match=f"already quantised as coded.*{format}"):
        coded_logits(k_quants, {"quantization": format})


def test_auto_gives_floats_int8(folder):
    with LLM(folder, device="cpu") as auto, LLM(folder, device="cpu", quantization="int8") as int8:
        assert auto.quantization == "int8"
        assert torch.equal(auto.logits(TOKENS), int8.logits(TOKENS))


def test_memory_is_counted_in_the_files_own_bytes(k_quants, monkeypatch):
    stored = sum(nbytes for _, nbytes in Coded(k_quants, stacks=False).sizes().values())
    monkeypatch.setattr(loader, "free_bytes", lambda _: 1.25 * stored)
    coded_logits(k_quants, {})
    with pytest.raises(OutOfMemoryError, match="quantization='none'"):
        coded_logits(k_quants, {"quantization": "none"})
    monkeypatch.setattr(loader, "free_bytes", lambda _: stored)
    with pytest.raises(OutOfMemoryError, match="quantization='coded'"):
        coded_logits(k_quants, {})


@pytest.mark.parametrize(("stacks", "down"), [(True, "Q6_K"), (False, "Q6_K"), (True, None)])
def test_experts_keep_their_codes(tmp_path, stacks, down):
    folder = write_mixture(tmp_path, {"down_proj": down, "": "Q4_K"})
    assert error(folder, stacks=stacks) < INPUT_ROUNDING


def test_experts_that_cannot_be_stacked_are_widened_and_say_so(tmp_path):
    with pytest.warns(BrazeWarning, match="widening them to int8"):
        assert error(write_mixture(tmp_path, K_QUANTS), stacks=True) < INPUT_ROUNDING
