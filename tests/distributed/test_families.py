"""Every family against transformers, through all that the engine may do to a sequence."""

import warnings

import pytest
import torch

from braze import LLM, SamplingParams
from braze.llm import models
from braze.llm.cache.spec import PAGE_SIZE
from braze.llm.limits import MAX_STEP_TOKENS
from tests.distributed.answers import EXACT
from tests.llm.checkpoints import CONFIG, oracle_logits, prompt_of, random_tokens
from tests.llm.families import FAMILIES, write_family
from tests.llm.families_dense import DENSE
from tests.llm.families_experts import EXPERT_FAMILIES
from tests.llm.families_hybrid import HYBRIDS

CASES = FAMILIES | DENSE | EXPERT_FAMILIES | HYBRIDS
LONG = random_tokens(MAX_STEP_TOKENS + 18)
PARAMS = SamplingParams(
    max_tokens=36, temperature=0, ignore_eos=True, logprobs=CONFIG["vocab_size"]
)
TOLERANCE = 0.02  # The KV cache is half precision.


def summarise(result):
    """The tokens, and the log-probabilities that each generated one was drawn from."""
    [output] = result.outputs
    rows = [[row[token].logprob for token in range(len(row))] for row in output.logprobs]
    return result.prompt_token_ids + output.token_ids, torch.tensor(rows).numpy()


def observe(folder, ranks):
    options = EXACT | {"kv_cache_tokens": 18 * PAGE_SIZE, "tensor_parallel_size": ranks}
    with warnings.catch_warnings(action="error"), LLM(folder, **options) as llm:
        logits = llm.logits(LONG).numpy()
        # The first two fill the cache as they start, and then grow.
        batch = llm.generate([prompt_of(count, count) for count in (255, 253, 1, 30)], PARAMS)
        [first] = llm.generate(prompt_of(45, 45), PARAMS)
        history = summarise(first)[0]
        [second] = llm.generate({"prompt_token_ids": history + random_tokens(5)}, PARAMS)
        pools = [pool for each in llm.engine.schedulers for pool in each.cache.pools]
        return {
            "logits": logits,
            "answers": [summarise(each) for each in (*batch, second)],
            "repeated": len(history) - second.num_cached_tokens,
            "was preempted": llm.engine.stats().preemptions > 0,
            "keeps all keys": any(pool.keeps_all for pool in pools),
        }


def test_every_family_has_a_case():
    assert {model_type for model_type, *_ in CASES.values()} == set(models.FAMILIES)


@pytest.mark.parametrize("name", CASES)
def test_logits_match_transformers_in_one_process_and_on_two_ranks(tmp_path, on_ranks, name):
    oracle = write_family(tmp_path, name, CASES)
    expected = oracle_logits(oracle, LONG)
    for seen in (observe(tmp_path, 1), on_ranks(2, observe, tmp_path, 2)[0]):
        torch.testing.assert_close(torch.tensor(seen["logits"]), expected, atol=TOLERANCE, rtol=0)
        for tokens, logprobs in seen["answers"]:
            wanted = oracle_logits(oracle, tokens[:-1])[-len(logprobs) :].log_softmax(-1)
            torch.testing.assert_close(torch.tensor(logprobs), wanted, atol=TOLERANCE, rtol=0)
        assert seen["repeated"] <= PAGE_SIZE
        assert seen["was preempted"] or not seen["keeps all keys"]
