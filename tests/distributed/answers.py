"""A workload whose results must not depend on the layout."""

import numpy as np

from braze import SamplingParams, StructuredOutputsParams
from tests.llm.checkpoints import prompt_of, random_tokens

EXACT = {"quantization": "none", "device": "cpu"}
# Sums come in another order, which now and then moves a key across a rounding of the fp16 cache.
TOLERANCE = 0.02


def sizes(tensor, pipeline, data):
    return {
        "tensor_parallel_size": tensor,
        "pipeline_parallel_size": pipeline,
        "data_parallel_size": data,
    }


def answers(llm):
    """Logits over two steps, a mixed batch that decodes through graphs, and a stream."""
    common = {"max_tokens": 9, "ignore_eos": True}
    params = [
        SamplingParams(temperature=0, logprobs=2, **common),
        SamplingParams(temperature=0, repetition_penalty=1.7, **common),
        SamplingParams(temperature=0.8, top_k=3, seed=5, logprobs=0, n=2, **common),
        SamplingParams(temperature=0, max_tokens=40, ignore_eos=True, logprobs=0),
        SamplingParams(
            temperature=0,
            prompt_logprobs=1,
            logit_bias={66: 1.5},
            structured_outputs=StructuredOutputsParams(regex="([a-f][0-9]){4}"),
        ),
    ]
    results = llm.generate([prompt_of(count, count) for count in (1, 540, 31, 5, 140)], params)
    scores = [next(iter(each.values())).logprob for each in results[-1].prompt_logprobs[1:]]
    outputs = [output for result in results for output in result.outputs]
    return {
        "logits": llm.logits([260, *random_tokens(530)]).numpy(),
        "tokens": [output.token_ids for output in outputs],
        "logprobs": np.array([output.cumulative_logprob or 0 for output in outputs] + scores),
        "text": "".join(llm.stream("Once", SamplingParams(temperature=0, **common))),
    }


def assert_same(actual, expected):
    for name in ("logits", "logprobs"):
        assert np.abs(actual[name] - expected[name]).max() < TOLERANCE, name
    assert (actual["tokens"], actual["text"]) == (expected["tokens"], expected["text"])
