"""A model's own sampling defaults, and the seed that means any."""

import json

import pytest

from braze import LLM, SamplingParams
from braze.errors import ModelError
from braze.llm.sources.generation import sampling_defaults
from tests.llm.checkpoints import write_checkpoint

OWN = {"temperature": 0.6, "top_p": 0.9, "top_k": 20, "min_p": 0.05, "repetition_penalty": 1.1}


def test_the_defaults_that_transformers_saved(tmp_path):
    from transformers import GenerationConfig

    assert sampling_defaults(tmp_path) == {}
    GenerationConfig(do_sample=True, eos_token_id=[1, 2], **OWN).save_pretrained(tmp_path)
    assert sampling_defaults(tmp_path) == OWN


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"temperature": 0, "top_k": 0, "top_p": None}, {"temperature": 0.0, "top_k": 0}),
        ({"top_k": 20.0}, {"top_k": 20}),
        ({"do_sample": False}, {}),
        ({"do_sample": False, "temperature": 0.6}, {"temperature": 0.6}),
    ],
)
def test_only_values_that_are_set_count(tmp_path, fields, expected):
    (tmp_path / "generation_config.json").write_text(json.dumps(fields))
    assert sampling_defaults(tmp_path) == expected


@pytest.mark.parametrize("name", OWN)
@pytest.mark.parametrize("value", [-2, "0,7", True, [1], float("nan"), 1e999])
def test_a_bad_value_names_the_file_and_the_field(tmp_path, name, value):
    (tmp_path / "generation_config.json").write_text(json.dumps({name: value}))
    with pytest.raises(ModelError, match=rf"generation_config\.json: {name} must be"):
        sampling_defaults(tmp_path)


def test_an_integer_too_large_for_a_float_is_a_bad_value(tmp_path):
    (tmp_path / "generation_config.json").write_text(json.dumps({"temperature": 10**400}))
    with pytest.raises(ModelError, match="temperature must be finite"):
        sampling_defaults(tmp_path)


def test_a_seed_of_minus_one_is_any_seed(tmp_path):
    with LLM(write_checkpoint(tmp_path), quantization="none") as llm:

        def answers(seed):
            results = llm.generate(["Hi"] * 3, SamplingParams(seed=seed, ignore_eos=True))
            return {tuple(result.outputs[0].token_ids) for result in results}

        assert (len(answers(-1)), len(answers(-2))) == (3, 1)
