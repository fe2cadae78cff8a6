"""Recurrent layers on pipeline stages."""

from braze import LLM
from tests.distributed.answers import EXACT, answers, assert_same
from tests.llm.families import write_family
from tests.llm.families_hybrid import HYBRIDS


def observe(folder, stages):
    with LLM(folder, pipeline_parallel_size=stages, **EXACT) as llm:
        return answers(llm)


def test_a_stage_that_holds_only_a_state_follows_one_with_keys_too(tmp_path, on_ranks):
    write_family(tmp_path, "qwen3_5", HYBRIDS)
    assert_same(on_ranks(2, observe, tmp_path, 2)[0], observe(tmp_path, 1))
