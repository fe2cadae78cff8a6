"""LoRA adapters on each kind of rank, against one process."""

from unittest import mock

import numpy as np
import pytest

from braze import LLM, SamplingParams, errors, settings
from braze.llm.engine import adapters
from braze.llm.parallel import engine, messages
from tests.distributed.answers import EXACT, TOLERANCE, sizes
from tests.llm.adapters import peft_logits, write_adapter
from tests.llm.checkpoints import edit_json, load_oracle, oracle_logits, prompt_of, random_tokens
from tests.llm.coded import ACT_ORDER, K_QUANTS, TOKENS, coded_llm, relative_error, write_coded

GREEDY = SamplingParams(max_tokens=6, temperature=0, ignore_eos=True)


@pytest.fixture(scope="module")
def loras(tmp_path_factory, model):
    base = load_oracle(model)
    options = [{}, {"r": 9, "target_modules": ["v_proj", "down_proj"]}, {}]
    loras = [write_adapter(tmp_path_factory.mktemp("lora"), base, **each) for each in options]
    edit_json(loras[2].lora_path / "adapter_config.json", rank_pattern={"1.mlp.up_proj": 2})
    return loras


def run(folder, options, loras, values):
    first, second, misfit = loras
    with (
        settings.override(**values),
        mock.patch.object(adapters, "ADAPTER_BYTES", 0),
        mock.patch.object(engine, "send_all", wraps=engine.send_all) as sent,
        LLM(folder, **EXACT | options) as llm,
    ):
        with pytest.raises(errors.ModelError, match=r"layers\.1\.mlp\.up_proj"):
            llm.generate("a", lora_request=misfit)
        logits = [llm.logits(random_tokens(50), lora_request=each) for each in (first, second)]
        prompts = [prompt_of(count, count) for count in (1, 40, 31, 5)]
        results = llm.generate(prompts, GREEDY, lora_request=[first, None, second, first])
    runs = [each for call in sent.call_args_list for _, each in call.args[0]]
    changes = [each.plan.adapters for each in runs if isinstance(each, messages.Run)]
    loads = sum(len(each.added) for each in changes if each)
    return np.stack(logits), [each.outputs[0].token_ids for each in results], loads


@pytest.mark.parametrize(
    ("layout", "values"),
    [
        ((2, 2, 1), {}),
        ((1, 1, 2), {}),
        ((2, 1, 1), {"overlap": True, "overlap_chunks": 3}),
        ((2, 1, 1), {"overlap": True, "overlap_gemm": "torch", "quantization": "none"}),
    ],
    ids=str,
)
def test_every_rank_gets_the_answers_of_one_process(on_ranks, model, loras, layout, values):
    logits, tokens, _ = run(model, {}, loras, {})
    results = on_ranks(int(np.prod(layout)), run, model, sizes(*layout), loras, values)
    for actual_logits, actual_tokens, _ in results:
        assert np.abs(actual_logits - logits).max() < TOLERANCE
        assert actual_tokens == tokens
    # No adapter is sent with each step. With no room to spare, each may be sent again later.
    assert 3 <= results[0][2] <= 5


def logits_on_codes(folder, options, lora):
    with coded_llm(folder, **options) as llm:
        return llm.logits(TOKENS, lora_request=lora).numpy()


@pytest.mark.parametrize("types", [K_QUANTS, ACT_ORDER], ids=["mixed types", "activation order"])
def test_a_files_own_codes_take_adapters(on_ranks, tmp_path, types):
    folder = write_coded(tmp_path / "model", types, attention_bias=True)
    base = load_oracle(folder)
    lora = write_adapter(tmp_path / "lora", base, lora_alpha=20)
    expected = peft_logits(base, lora, TOKENS)
    change = relative_error(oracle_logits(base, TOKENS), expected)
    split = on_ranks(2, logits_on_codes, folder, sizes(2, 1, 1), lora)[0]
    for logits in (logits_on_codes(folder, {}, lora), split):
        assert relative_error(logits, expected) < change / 20
