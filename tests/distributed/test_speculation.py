"""Drafts on many ranks."""

from dataclasses import replace

import pytest

from braze import LLM
from tests.distributed.answers import EXACT, sizes
from tests.llm.test_speculation import (
    LONG,
    NONE,
    OPTIONS,
    PROMPTS,
    counting,
    drafting,
    mostly_right,
)


def with_and_without(folder, layout):
    params = [replace(LONG, **OPTIONS[name]) for name in ("greedy", "penalties", "grammar")]
    options = EXACT | sizes(*layout) | {"kv_cache_tokens": 192}
    with LLM(folder, **options, speculative_config=NONE) as llm:
        expected = llm.generate(PROMPTS, params)
    asked = {"method": "ngram"} if layout[0] > 1 else None
    with LLM(folder, **options, speculative_config=asked) as llm:
        with drafting(mostly_right(expected)), counting(llm) as counts:
            return llm.generate(PROMPTS, params) == expected, counts


@pytest.mark.parametrize("layout", [(2, 1, 1), (1, 2, 1)], ids=str)
def test_drafts_change_no_bit_on_any_rank(on_ranks, model, layout):
    (driver, (drafted, accepted)), (follower, _) = on_ranks(2, with_and_without, model, layout)
    assert driver
    assert follower
    assert drafted > accepted > 20
