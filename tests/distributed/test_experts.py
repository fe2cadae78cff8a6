"""Biased experts, shared experts and latents, with expert parallelism."""

import pytest

from tests.distributed.answers import assert_same, sizes
from tests.distributed.test_layouts import run
from tests.llm.test_expert_families import write


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes", "layout"),
    [("gpt_oss", {}, (2, 1, 2)), ("deepseek_v3", {"first_k_dense_replace": 0}, (1, 2, 2))],
    ids=["tensor ranks", "stages"],
)
def test_replicas_share_out_the_experts(tmp_path, on_ranks, name, changes, layout):
    write(tmp_path, name, **changes)
    assert_same(on_ranks(4, run, tmp_path, sizes(*layout))[-1], run(tmp_path, {}))
