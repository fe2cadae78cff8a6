"""Each rank finds its own part of the weights in the cache."""

from unittest import mock

import pytest

from braze import LLM, cache, ops
from tests.distributed.answers import EXACT
from tests.llm.checkpoints import random_tokens, write_checkpoint


def start(folder, layout):
    with (
        mock.patch.object(ops, "pack_weight", wraps=ops.pack_weight) as pack,
        LLM(folder, **EXACT, **layout) as llm,
    ):
        return llm.logits(random_tokens(9)).numpy(), pack.call_count


@pytest.mark.parametrize(("kind", "entries"), [("tensor", 2), ("pipeline", 2), ("data", 1)])
def test_a_second_start_packs_nothing(on_ranks, tmp_path, kind, entries):
    folder, layout = write_checkpoint(tmp_path), {f"{kind}_parallel_size": 2}
    first, second = (on_ranks(2, start, folder, layout) for _ in range(2))
    assert any(packed for _, packed in first)
    assert not any(packed for _, packed in second)
    assert (first[0][0] == second[0][0]).all()
    assert sum(str(folder.resolve()) in entry.name for entry in cache.entries()) == entries
