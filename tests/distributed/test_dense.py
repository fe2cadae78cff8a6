"""Gemma 4 on pipeline stages and replicas, and an adapter of fused weights on tensor ranks."""

import pytest
import torch

from braze import LLM, SamplingParams
from braze.errors import ArgumentError
from braze.llm.limits import MAX_STEP_TOKENS
from tests.distributed.answers import EXACT, TOLERANCE
from tests.llm.adapters import peft_logits, write_adapter
from tests.llm.checkpoints import oracle_logits, prompt_of, random_tokens
from tests.llm.families import write_family
from tests.llm.families_dense import DENSE, GEMMA4, GEMMA4_EXPERTS, PER_LAYER, adjust_gemma4

TOKENS = random_tokens(41)


def logits(folder, layout, lora=None):
    with LLM(folder, **EXACT, **layout) as llm:
        return llm.logits(TOKENS, lora_request=lora).numpy()


def assert_close(actual, expected):
    torch.testing.assert_close(torch.tensor(actual), expected, atol=TOLERANCE, rtol=0)


def test_gemma4_on_two_stages(tmp_path, on_ranks):
    expected = oracle_logits(write_family(tmp_path, "gemma4, experts", DENSE), TOKENS)
    assert_close(on_ranks(2, logits, tmp_path, {"pipeline_parallel_size": 2})[0], expected)


def long_answer(folder, layout):
    with LLM(folder, **EXACT, **layout) as llm:
        params = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True)
        results = llm.generate([prompt_of(MAX_STEP_TOKENS + 9), prompt_of(5)], params)
        return [each.outputs[0].token_ids for each in results]


def test_a_replica_with_no_logits_to_give_still_lends_its_experts(tmp_path, on_ranks):
    fields = GEMMA4 | PER_LAYER | GEMMA4_EXPERTS
    write_family(tmp_path, "both", {"both": ("gemma4_text", fields, adjust_gemma4)})
    layout = {"data_parallel_size": 2, "enable_expert_parallel": True}
    assert on_ranks(2, long_answer, tmp_path, layout)[0] == long_answer(tmp_path, {})


def refusal(folder):
    with pytest.raises(ArgumentError) as caught:
        logits(folder, {"pipeline_parallel_size": 2})
    return str(caught.value)


def test_layers_that_share_keys_are_not_cut_into_stages(tmp_path, on_ranks):
    write_family(tmp_path, "gemma4, per-layer inputs", DENSE)
    assert "use tensor_parallel_size" in on_ranks(2, refusal, tmp_path)[0]


def test_an_adapter_of_fused_projections(tmp_path, on_ranks):
    oracle = write_family(tmp_path / "base", "phi3", DENSE)
    lora = write_adapter(tmp_path / "lora", oracle)
    actual = on_ranks(2, logits, tmp_path / "base", {"tensor_parallel_size": 2}, lora)[0]
    assert_close(actual, peft_logits(oracle, lora, TOKENS))
