import pickle
from collections import Counter

import pytest
import torch

from braze import BrazeError, SamplingParams
from braze.llm.sampling.penalties import Penalties
from tests.llm.checkpoints import EOS, oracle_logits, prompt_of, random_tokens

PROMPT = prompt_of(9)


def complete(llm, **options):
    options = {"max_tokens": 20, "ignore_eos": True} | options
    return llm.generate(PROMPT, SamplingParams(**options))[0].outputs


def test_a_seed_repeats_and_others_differ(llm):
    first, second = complete(llm, seed=1, n=2)
    assert complete(llm, seed=1, n=2) == [first, second]
    assert (first.index, second.index) == (0, 1)
    others = [second, *complete(llm, seed=2), *complete(llm), *complete(llm)]
    assert len({tuple(each.token_ids) for each in [first, *others]}) == 5


@pytest.mark.parametrize(
    "narrow", [{"top_k": 1}, {"top_p": 1e-60}, {"min_p": 1}, {"temperature": 1e-50}]
)
def test_the_narrowest_filters_are_greedy(llm, narrow):
    assert complete(llm, **narrow) == complete(llm, temperature=0)


def test_draws_follow_the_models_distribution(llm, oracle):
    logits, tokens = oracle_logits(oracle, PROMPT["prompt_token_ids"])[-1].topk(4)
    outputs = complete(llm, n=600, max_tokens=1, temperature=0.5, top_k=4, seed=0)
    counts = Counter(output.token_ids[0] for output in outputs)
    assert set(counts) <= set(tokens.tolist())
    shares = torch.tensor([counts[token] / 600 for token in tokens.tolist()])
    torch.testing.assert_close(shares, (logits / 0.5).softmax(0), atol=0.06, rtol=0)


def test_repetition_penalty_matches_transformers(llm, oracle):
    ids = torch.tensor([PROMPT["prompt_token_ids"]])
    expected = oracle.generate(ids, max_new_tokens=30, do_sample=False, repetition_penalty=1.7)
    [output] = complete(llm, max_tokens=30, temperature=0, repetition_penalty=1.7, ignore_eos=False)
    assert output.token_ids == expected[0, 9:].tolist()
    assert output.token_ids != complete(llm, max_tokens=30, temperature=0)[0].token_ids


@pytest.mark.parametrize(("presence", "frequency"), [(-1.5, 0), (0, -0.7), (2, 0.5)])
def test_presence_and_frequency_count_the_output(llm, oracle, presence, frequency):
    options = {"presence_penalty": presence, "frequency_penalty": frequency}
    tokens = complete(llm, temperature=0, **options)[0].token_ids
    logits = oracle_logits(oracle, PROMPT["prompt_token_ids"] + tokens)[8:-1]
    for step, row in enumerate(logits):
        for token, count in Counter(tokens[:step]).items():
            row[token] -= presence + frequency * count
    assert tokens == logits.argmax(-1).tolist()


def test_logprobs_are_the_models_own(llm, oracle):
    [output] = complete(llm, max_tokens=6, temperature=3, seed=0, presence_penalty=2, logprobs=2)
    rows = oracle_logits(oracle, PROMPT["prompt_token_ids"] + output.token_ids)[8:-1]
    total = 0
    for row, token, top in zip(
        rows.log_softmax(-1), output.token_ids, output.logprobs, strict=True
    ):
        assert set(top) == {token, *row.topk(2).indices.tolist()}
        for each, entry in top.items():
            assert entry.logprob == pytest.approx(float(row[each]), abs=0.02)
            assert entry.rank == pytest.approx(int((row >= row[each]).sum()), abs=1)
        total += float(row[token])
    assert output.cumulative_logprob == pytest.approx(total, abs=0.05)


def test_what_ends_an_answer(llm, dictate):
    tokens = [
        *llm.generate("ab", SamplingParams(max_tokens=1))[0].prompt_token_ids[1:],
        EOS,
        70,
        70,
    ]

    def ending(**options):
        output, _ = dictate(llm, [1], tokens, **options)
        return output.text, len(output.token_ids), output.finish_reason, output.stop_reason

    assert ending() == ("ab", 3, "stop", None)
    assert ending(ignore_eos=True) == ("abgg", 5, "length", None)
    assert ending(stop_token_ids=[tokens[1]]) == ("a", 2, "stop", tokens[1])
    assert ending(ignore_eos=True, stop=["gg", "bg"]) == ("a", 4, "stop", "bg")


def test_the_context_ends_an_answer(llm):
    prompt = {"prompt_token_ids": random_tokens(llm.max_model_len - 3)}
    [result] = llm.generate(prompt, SamplingParams(max_tokens=None, ignore_eos=True))
    assert (len(result.outputs[0].token_ids), result.outputs[0].finish_reason) == (3, "length")


def test_extreme_values_still_sample(llm):
    options = {"temperature": 1e300, "top_k": 2**70, "repetition_penalty": 1e-300, "logprobs": 999}
    [output] = complete(llm, max_tokens=2, **options)
    assert [len(top) for top in output.logprobs] == [261, 261]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n", 0),
        ("n", True),
        ("max_tokens", 0),
        ("max_tokens", 2.5),
        ("temperature", -1),
        ("temperature", float("nan")),
        ("temperature", "1"),
        ("presence_penalty", None),
        ("top_p", 0),
        ("top_p", 1.1),
        ("top_k", -2),
        ("min_p", 2),
        ("repetition_penalty", 0),
        ("presence_penalty", 3),
        ("frequency_penalty", -3),
        ("seed", 2**64),
        ("logprobs", -2),
        ("prompt_logprobs", -2),
        ("min_tokens", -1),
        ("truncate_prompt_tokens", 0),
        ("logit_bias", [1]),
        ("logit_bias", {"a": 1}),
        ("logit_bias", {1: float("nan")}),
        ("allowed_token_ids", []),
        ("bad_words", [""]),
        ("structured_outputs", {"regex": "a"}),
        ("detokenize", 0),
        ("stop", ""),
        ("stop", [1]),
        ("stop_token_ids", 4),
        ("ignore_eos", "no"),
    ],
)
def test_a_bad_value_is_named(name, value):
    with pytest.raises(BrazeError, match=rf"\b{name} must"):
        SamplingParams(**{name: value})
    params = SamplingParams()
    with pytest.raises(BrazeError, match=rf"\b{name} must"):
        setattr(params, name, value)
    assert params == SamplingParams()


def test_penalties_see_each_token_once(llm, monkeypatch):
    extend, seen = Penalties.extend, []
    monkeypatch.setattr(
        Penalties, "extend", lambda self, ids: extend(self, seen.extend(ids) or ids)
    )
    params = SamplingParams(max_tokens=50, frequency_penalty=0.5, ignore_eos=True)
    for _ in range(2):  # The second starts from the prefix cache.
        seen.clear()
        [result] = llm.generate({"prompt_token_ids": [3, 4] * 300}, params)
        assert seen == result.prompt_token_ids + result.outputs[0].token_ids[:-1]


def test_logprobs_take_little_memory_until_they_are_read(llm):
    request = llm.new_request(
        llm.prepare_prompt("a"), SamplingParams(max_tokens=200, ignore_eos=True, logprobs=20)
    )
    llm._finish(request.sequences)
    logprobs = request.sequences[0].logprobs
    assert (
        len(pickle.dumps([each for each in vars(logprobs).values() if not callable(each)]))
        < 200 * 200
    )
    assert list(logprobs) == logprobs[:] == request.output().outputs[0].logprobs
    assert len(logprobs[-1]) in (20, 21)
