"""A quantised checkpoint, of which each tensor rank reads its own part."""

import numpy as np

from braze import LLM
from tests.llm.checkpoints import load_oracle, oracle_logits
from tests.llm.schemes import case_of, write_pair
from tests.llm.test_schemes import TOKENS, TOLERANCE


def logits(folder):
    with LLM(folder, device="cpu", tensor_parallel_size=2) as llm:
        return llm.logits(TOKENS).numpy()


def test_activation_order_on_two_tensor_ranks(on_ranks, tmp_path):
    name = "gptq, 4 bits, reordered"
    quantized, floats = write_pair(tmp_path, lambda _: name, case_of(name).config)
    expected = oracle_logits(load_oracle(floats), TOKENS).numpy()
    for actual in on_ranks(2, logits, quantized):
        assert np.linalg.norm(actual - expected) < TOLERANCE * np.linalg.norm(expected)
