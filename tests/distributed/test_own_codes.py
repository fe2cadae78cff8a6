"""Tensor ranks cut a quantised file at its blocks."""

import pytest

from braze.errors import ArgumentError
from tests.llm.checkpoints import load_oracle, oracle_logits
from tests.llm.coded import (
    ACT_ORDER,
    K_QUANTS,
    TOKENS,
    coded_logits,
    relative_error,
    write_coded,
    write_mixture,
)

EXPERTS = {"down_proj": "Q6_K", "": "Q4_K"}


@pytest.mark.parametrize(
    ("write", "types"),
    [(write_coded, K_QUANTS), (write_coded, ACT_ORDER), (write_mixture, EXPERTS)],
    ids=["heads inside a block", "activation order", "experts"],
)
def test_two_ranks_agree_with_transformers(on_ranks, tmp_path, write, types):
    folder = write(tmp_path, types)
    options = {"tensor_parallel_size": 2, "stacks": write is write_mixture}
    logits = on_ranks(2, coded_logits, folder, options)[0]
    assert relative_error(logits, oracle_logits(load_oracle(folder), TOKENS)) < 0.04


def refusal(folder):
    with pytest.raises(ArgumentError) as caught:
        coded_logits(folder, {"tensor_parallel_size": 4})
    return str(caught.value)


def test_experts_with_fewer_blocks_than_ranks_are_refused(on_ranks, tmp_path):
    assert (
        "512 columns are in blocks of 256"
        in on_ranks(4, refusal, write_mixture(tmp_path, EXPERTS))[0]
    )
