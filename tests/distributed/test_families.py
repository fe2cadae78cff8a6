"""Every family against transformers, through all that the engine may do to a sequence."""

import warnings
from functools import partial

import pytest
import torch

from braze import LLM, SamplingParams
from braze.llm import models
from braze.llm.cache.spec import PAGE_SIZE
from braze.llm.limits import MAX_STEP_TOKENS
from tests.distributed.answers import EXACT
from tests.llm.checkpoints import CONFIG, prompt_of, random_tokens
from tests.llm.families import FAMILIES, write_family
from tests.llm.families_dense import DENSE
from tests.llm.families_experts import EXPERT_FAMILIES
from tests.llm.families_hybrid import HYBRIDS
from tests.llm.small_models import expected_logits

CASES = FAMILIES | DENSE | EXPERT_FAMILIES | HYBRIDS
# These split a layer in a way of their own. The rest take two ranks in `make test-slow`.
OWN_SPLITS = {"phi3", "olmo3", "gpt_oss", "deepseek_v3", "qwen3_5", "lfm2", "granitemoehybrid"}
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
    options["speculative_config"] = {"method": "none"}  # With drafts, some end before pages do.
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


@pytest.mark.parametrize(
    ("name", "ranks"),
    [(name, 1) for name in CASES]
    + [pytest.param(n, 2, marks=() if n in OWN_SPLITS else pytest.mark.slow) for n in CASES],
)
def test_logits_match_transformers(tmp_path, on_ranks, name, ranks):
    oracle = write_family(tmp_path, name, CASES)
    oracle.set_attn_implementation("eager")
    # With latents, it is not the keys that are rounded.
    wanted = partial(expected_logits, oracle, half_keys=CASES[name][0] != "deepseek_v3")
    seen = observe(tmp_path, 1) if ranks == 1 else on_ranks(ranks, observe, tmp_path, ranks)[0]
    torch.testing.assert_close(torch.tensor(seen["logits"]), wanted(LONG), atol=TOLERANCE, rtol=0)
    for tokens, logprobs in seen["answers"]:
        rows = wanted(tokens[:-1])[-len(logprobs) :].log_softmax(-1)
        torch.testing.assert_close(torch.tensor(logprobs), rows, atol=TOLERANCE, rtol=0)
    assert seen["repeated"] <= PAGE_SIZE
    assert seen["was preempted"] or not seen["keeps all keys"]
