"""Ranks as a user starts them. The other tests in this folder need Linux."""

import sys

import pytest

from braze import LLM
from tests.distributed.answers import EXACT, answers, assert_same


@pytest.mark.skipif(sys.platform == "linux", reason="the other tests cover it")
def test_two_ranks_answer_as_one(model, expected):
    with LLM(model, tensor_parallel_size=2, **EXACT) as llm:
        assert_same(answers(llm), expected)
