"""Tensor ranks read their parts of tensors that llama.cpp's converter rearranged."""

import numpy as np
import pytest

from braze.errors import ArgumentError
from tests.llm.converted import RECORDED_ROWS, logits, unpack
from tests.llm.gguf_files import Type, contents

OPTIONS = {"quantization": "none", "tensor_parallel_size": 2}


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    return unpack(tmp_path_factory.mktemp("recorded"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen35", "gpt-oss", "granitehybrid", "deepseek2"])
def test_two_ranks_agree_with_transformers(on_ranks, recorded, name):
    actual, _ = on_ranks(2, logits, recorded / f"{name}.gguf", OPTIONS)[0]
    expected = np.load(recorded / f"{name}.npy")
    np.testing.assert_allclose(actual[RECORDED_ROWS], expected, atol=0.01, rtol=0)


def refusal(path):
    with pytest.raises(ArgumentError) as caught:
        logits(path, OPTIONS)
    return str(caught.value)


def test_value_heads_that_would_cut_a_block_are_refused(on_ranks, recorded, tmp_path):
    file = contents(recorded / "qwen35.gguf")
    file.quantize("blk.0.ssm_out.weight", Type.Q8_0)
    path = file.write(tmp_path / "model.gguf")
    assert "values of 16 in blocks of 32" in on_ranks(2, refusal, path)[0]
