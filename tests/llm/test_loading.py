"""What a model's small files decide at load."""

import json

import pytest

from braze import LLM, BrazeError, SamplingParams
from braze.llm import loading
from tests.llm.checkpoints import edit_json, prompt_of, write_checkpoint

RECOMMENDED = {
    "temperature": 0.6,
    "top_p": 0.8,
    "top_k": 5,
    "min_p": 0.1,
    "repetition_penalty": 1.5,
}
NEUTRAL = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}


@pytest.mark.parametrize("name", RECOMMENDED)
def test_the_models_sampling_defaults_apply_where_the_caller_sets_none(tmp_path, llm, name):
    def answer(model, **options):
        params = SamplingParams(max_tokens=60, seed=1, ignore_eos=True, **options)
        return model.generate(prompt_of(9), params)[0].outputs[0].token_ids

    own = {name: RECOMMENDED[name]}
    (write_checkpoint(tmp_path) / "generation_config.json").write_text(json.dumps(own))
    with LLM(tmp_path, quantization="none", device="cpu") as tuned:
        assert answer(tuned) == answer(llm, **own) != answer(llm)
        assert answer(tuned, **NEUTRAL) == answer(llm)


@pytest.mark.parametrize(
    ("fields", "options", "reason"),
    [
        ({"model_type": "mamba"}, {}, "unknown architecture"),
        ({}, {"max_model_len": 10**6}, "the model's limit"),
        ({}, {"tensor_parallel_size": 7}, "only 6 attention heads"),
    ],
)
def test_the_config_refuses_before_any_weight_is_fetched(
    tmp_path, monkeypatch, fields, options, reason
):
    def locate(_, check, **_options):
        check(tmp_path)
        pytest.fail("the weights were fetched")

    edit_json(write_checkpoint(tmp_path) / "config.json", **fields)
    monkeypatch.setattr(loading, "locate", locate)
    with pytest.raises(BrazeError, match=reason):
        LLM("owner/model", device="cpu", **options)
