"""Numbers that stop being finite fail their own request, and no other."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from braze import LLM, SamplingParams
from braze.errors import NumericalError
from tests.llm.checkpoints import load_oracle, oracle_logits, write_checkpoint

POISON = 7
CLEAN, SPOILT = {"prompt_token_ids": [1, 2, 3]}, {"prompt_token_ids": [1, POISON, 3]}
ONE_TOKEN = SamplingParams(max_tokens=1, temperature=0)


def edited(folder, edit):
    file = write_checkpoint(folder) / "model.safetensors"
    weights = load_file(file)
    edit(weights)
    save_file(weights, file)
    return folder


@pytest.mark.parametrize("quantization", ["none", "int8", "int4"])
def test_only_the_request_with_nan_fails(tmp_path, quantization):
    folder = edited(
        tmp_path, lambda w: w["model.embed_tokens.weight"][POISON, 5:6].fill_(torch.nan)
    )
    with LLM(folder, quantization=quantization, device="cpu") as llm:
        [expected] = llm.generate(CLEAN, ONE_TOKEN)
        with pytest.raises(
            NumericalError, match=r"prompt 1: .* not finite after 3 tokens"
        ) as caught:
            llm.generate([CLEAN, SPOILT, CLEAN], ONE_TOKEN)
        first, failed, last = caught.value.results
        assert first == last == expected
        assert (failed.outputs[0].finish_reason, failed.outputs[0].token_ids) == ("error", [])
        with pytest.raises(NumericalError):
            list(llm.stream(SPOILT))
        with pytest.raises(NumericalError):
            llm.logits(SPOILT["prompt_token_ids"])
        assert llm.generate(CLEAN, ONE_TOKEN) == [expected]  # In pages that held NaN.


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_k": 3}, {"repetition_penalty": 2}])
def test_one_bad_logit_is_enough(tmp_path, value, options):
    def edit(weights):
        weights["lm_head.weight"][2] = 0
        weights["lm_head.weight"][1:3, 0] = torch.tensor([value, -value])

    with LLM(edited(tmp_path, edit), quantization="none", device="cpu") as llm:
        with pytest.raises(NumericalError):
            llm.generate(CLEAN, SamplingParams(max_tokens=1, **options))


@pytest.mark.parametrize("quantization", ["none", "int8"])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("large", "small"), [("k", "q"), ("v", "o")])
def test_a_key_or_value_beyond_float16_is_an_error(tmp_path, quantization, sign, large, small):
    """One weight grows as much as another shrinks, so float32 gives ordinary logits."""

    def edit(weights):
        big, tiny = (
            weights[f"model.layers.1.self_attn.{each}_proj.weight"] for each in (large, small)
        )
        big[7] *= sign * 1e6  # Its rotary pair turns too slowly to matter over a few tokens.
        tiny *= 1e-6

    folder, tokens = edited(tmp_path, edit), [9, 1]
    assert oracle_logits(load_oracle(folder), tokens).isfinite().all()
    with LLM(folder, quantization=quantization, kv_cache_dtype="float16", device="cpu") as llm:
        with pytest.raises(NumericalError, match="float16"):
            llm.generate({"prompt_token_ids": tokens}, ONE_TOKEN)
