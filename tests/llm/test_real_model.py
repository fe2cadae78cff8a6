"""SmolLM2-135M-Instruct against transformers in fp32."""

import pytest
from tokenizers import Tokenizer

from braze import LLM, SamplingParams
from braze.llm.sources.hub import locate
from tests.llm.checkpoints import REAL_MODEL, load_oracle, mean_kl, oracle_logits

pytestmark = pytest.mark.model

TEXT = (
    "Brazing joins two pieces of metal by melting a third into the gap between them. The filler "
    "has a lower melting point than the parts, so they keep their shape while it flows. Capillary "
    "action draws the liquid into the joint, which is why the fit must be close and the surfaces "
    "clean. A flux keeps oxygen away until the metal has cooled. Plumbers use the method on copper "
    "pipe, and frame builders have long used it on steel bicycles, because it needs less heat than "
    "welding and leaves a neat seam. Done well, the joint is often stronger than the filler itself."
)
DECODED = 32
# Of llama.cpp's Q8_0 on TEXT (llama-cpp-python 0.3.38, flash attention off, its better setting).
Q8_0_KL = 0.0049


@pytest.fixture(scope="module")
def tokens():
    return Tokenizer.from_file(str(locate(REAL_MODEL) / "tokenizer.json")).encode(TEXT).ids


@pytest.fixture(scope="module")
def expected(tokens):
    return oracle_logits(load_oracle(locate(REAL_MODEL)), tokens)


@pytest.mark.parametrize(("quantization", "limit"), [("none", 1e-4), ("int8", 1.25 * Q8_0_KL)])
def test_quality_through_prefill_and_decode(tokens, expected, dictate, quantization, limit):
    with LLM(REAL_MODEL, quantization=quantization, device="cpu") as llm:
        assert mean_kl(expected, llm.logits(tokens)) <= limit
        _, logits = dictate(llm, tokens[:-DECODED], tokens[-DECODED:])
        assert mean_kl(expected[-DECODED - 1 : -1], logits) <= limit

        question = [{"role": "user", "content": "What is the capital of France?"}]
        answer = llm.chat(question, SamplingParams(temperature=0, max_tokens=40))[0].outputs[0]
        assert "Paris" in answer.text
