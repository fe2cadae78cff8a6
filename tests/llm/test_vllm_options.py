"""What scripts that were written for vLLM pass and read."""

import copy
import pickle
from dataclasses import replace

import pytest
import torch

from braze import LLM, BrazeError, PoolingParams, SamplingParams, ops
from braze.errors import ArgumentError, BrazeWarning, ContextLengthError
from braze.llm.limits import MAX_STEP_SCORES
from tests.llm.checkpoints import BOS, EOS, oracle_logits, prompt_of, random_tokens

PROMPT = prompt_of(9)
CHAT = [{"role": "user", "content": "Hi"}]


def greedy(llm, **options):
    params = SamplingParams(**{"temperature": 0, "max_tokens": 12} | options)
    return llm.generate(PROMPT, params)[0].outputs[0]


def ids(llm, text):
    return llm.tokenizer.encode(text, add_special_tokens=False)


@pytest.mark.parametrize("size", [1, 31, 64, 261, 1003])
@pytest.mark.parametrize("temperature", [0.0, 0.8])
def test_a_mask_is_minus_infinity(size, temperature):
    generator = torch.Generator().manual_seed(size)
    logits = torch.randn(9, size, generator=generator)
    bits = torch.rand(9, size + -size % 32, generator=generator) < 0.3
    bits[0], bits[1, 0], logits[1, 0] = False, False, torch.nan
    words = (bits.view(9, -1, 32).long() << torch.arange(32)).sum(2).int()
    filters = [torch.full((9,), each) for each in (temperature, 5, 0.9, 0.0)]
    uniform = torch.rand(9, generator=generator)
    expected = ops.sample(logits + bits[:, :size].float().log(), *filters, uniform)
    assert ops.sample(logits, *filters, uniform, allowed=words).equal(expected)
    assert expected[:2].tolist() == [-1, -1]


@pytest.mark.parametrize("length", [1, 2, 33, 300])
def test_prompt_logprobs_are_the_models(llm, oracle, plans, length):
    prompt, options = prompt_of(length), {"max_tokens": 3, "seed": 0, "n": 2}
    [plain] = llm.generate(prompt, SamplingParams(**options))  # It fills the prefix cache.
    [result] = llm.generate(prompt, SamplingParams(prompt_logprobs=2, **options))
    assert (plain.prompt_logprobs, result.outputs) == (None, plain.outputs)
    first, *entries = result.prompt_logprobs
    tokens = prompt["prompt_token_ids"]
    rows = oracle_logits(oracle, tokens).log_softmax(1)[:-1]
    assert first is None
    for row, token, entry in zip(rows, tokens[1:], entries, strict=True):
        assert next(iter(entry)) == token
        assert {1, 2} <= {each.rank for each in entry.values()}
        for each, found in entry.items():
            assert found.logprob == pytest.approx(float(row[each]), abs=0.02)
            assert (row > row[each] + 0.02).sum() < found.rank <= (row > row[each] - 0.02).sum()
    scored = [[each.outputs for each in plan.chunks if each.task == "score"] for plan in plans]
    assert sum(map(sum, scored)) == length - 1
    assert max(map(sum, scored)) <= MAX_STEP_SCORES


def test_minus_one_lists_the_whole_vocabulary(llm):
    [result] = llm.generate("a", SamplingParams(max_tokens=1, logprobs=-1, prompt_logprobs=-1))
    assert len(result.prompt_logprobs[1]) == len(result.outputs[0].logprobs[0]) == 261


def test_bias_allowed_ids_and_bad_words_match_transformers(llm, oracle):
    def expected(**options):
        prompt = torch.tensor([PROMPT["prompt_token_ids"]])
        return oracle.generate(prompt, max_new_tokens=12, do_sample=False, **options)[
            0, 9:
        ].tolist()

    bias = {5: 3.0, greedy(llm).token_ids[0]: -4.0}
    tokens = greedy(llm, logit_bias={str(k): v for k, v in bias.items()}, repetition_penalty=1.5)
    sequence_bias = {(token,): value for token, value in bias.items()}
    assert tokens.token_ids == expected(sequence_bias=sequence_bias, repetition_penalty=1.5)

    letters = ids(llm, "abcd")
    only = {"prefix_allowed_tokens_fn": lambda *_: letters}
    free = greedy(llm, allowed_token_ids=letters)
    assert free.token_ids == expected(**only)
    words = [free.text[1:4], free.text[5:7]]
    banned = greedy(llm, allowed_token_ids=letters, bad_words=words)
    assert banned.token_ids == expected(bad_words_ids=[ids(llm, each) for each in words], **only)
    assert not any(word in banned.text for word in words)


def test_min_tokens_hold_back_every_end(llm):
    [a] = ids(llm, "a")
    assert greedy(llm, logit_bias={EOS: 100}).token_ids == [EOS]
    assert greedy(llm, logit_bias={EOS: 100, a: 50}, min_tokens=3).token_ids == [a, a, a, EOS]
    stopped = greedy(llm, logit_bias={7: 100, a: 50}, stop_token_ids=[7], min_tokens=1)
    assert (stopped.token_ids, stopped.stop_reason) == ([a, 7], 7)
    assert greedy(llm, logit_bias={a: 100}, stop="aa", min_tokens=4).text == "aaa"
    with pytest.raises(ArgumentError, match="min_tokens must be at most max_tokens"):
        SamplingParams(min_tokens=17)


def test_min_tokens_hold_back_the_end_of_a_turn(llm):
    prompt = llm.prepare_chat(CHAT)
    prompt = prompt._replace(reply=replace(prompt.reply, end_ids=frozenset({BOS})))
    params = SamplingParams(temperature=0, min_tokens=2, logit_bias={BOS: 100, 7: 50})
    request = llm.new_request(prompt, params)
    llm._finish(request.sequences)
    assert request.output().outputs[0].token_ids == [7, 7, BOS]


def test_what_the_text_keeps(llm, dictate):
    tokens = [*ids(llm, "ab"), BOS, *ids(llm, "cd"), EOS]

    def text(**options):
        return dictate(llm, [1], tokens, **options)[0].text

    keep = {"include_stop_str_in_output": True}
    assert text() == text(**keep) == "abcd"
    assert text(skip_special_tokens=False, spaces_between_special_tokens=False) == "ab<s>cd"
    assert text(skip_special_tokens=False, **keep) == "ab<s>cd</s>"
    assert text(skip_special_tokens=False, stop="b<s") == "a"
    assert (text(stop="bc", **keep), text(stop="b<s>", **keep)) == ("abc", "ab")
    assert text(stop_token_ids=ids(llm, "c"), **keep) == "abc"
    assert text(detokenize=False) == ""
    with pytest.raises(ArgumentError, match="detokenize"):
        SamplingParams(stop="a", detokenize=False)


def test_truncation_keeps_the_end(llm):
    def kept(call, prompt, count):
        params = SamplingParams(max_tokens=1, truncate_prompt_tokens=count)
        return call(prompt, params)[0].prompt_token_ids

    assert kept(llm.generate, "x" * 50_000 + "abc", 3) == ids(llm, "abc")
    assert kept(llm.generate, PROMPT, 99) == PROMPT["prompt_token_ids"]
    assert kept(llm.generate, prompt_of(1500), -1) == random_tokens(1500)[-1279:]
    assert kept(llm.chat, CHAT, 4) == ids(llm, "ant]")


def test_params_can_be_assigned_and_a_request_keeps_its_own(llm):
    params = llm.get_default_sampling_params()
    assert (params.temperature, params.top_k, params.max_tokens) == (1, 0, 16)
    params.temperature, params.stop = 0, "never"
    params.stop.append("nor")
    twin = params.clone()
    assert twin == params == copy.deepcopy(params) == pickle.loads(pickle.dumps(params))
    stream = llm.stream(PROMPT, params)
    params.max_tokens, params.detokenize = 1, False
    params.stop.append("")
    assert "".join(stream) == llm.generate(PROMPT, twin)[0].outputs[0].text
    with pytest.raises(ArgumentError, match="stop must not hold an empty string"):
        llm.generate(PROMPT, params)
    with pytest.raises(BrazeError, match="temprature"):
        params.temprature = 1
    with pytest.raises(BrazeError, match="guided_decoding; use structured_outputs"):
        SamplingParams(guided_decoding=None)
    with pytest.raises(BrazeError, match="PoolingParams does not support step_tag_id"):
        PoolingParams(step_tag_id=1)


def test_a_seed_repeats_a_run_but_not_a_request(folder, llm):
    def run(seed):
        ignored = {"gpu_memory_utilization": 0.9, "enforce_eager": True, "max_num_seqs": 8}
        options = {"quantization": "none", "device": "cpu", "kv_cache_dtype": "auto", **ignored}
        with LLM(folder, seed=seed, **options) as seeded:
            results = seeded.generate(["Hi"] * 2) + seeded.generate("Hi")
            assert seeded.generate("Hi", own) == llm.generate("Hi", own)
        assert [(each.request_id, each.finished) for each in results] == [(n, True) for n in "012"]
        return [tuple(each.outputs[0].token_ids) for each in results]

    own = SamplingParams(seed=5)
    first = run(1)
    assert run(1) == first
    assert len({*first, *run(-2)}) == 6


@pytest.mark.parametrize(
    "options",
    [{"hf_overrides": {"rope_theta": 1}}, {"kv_cache_dtype": "fp8"}, {"max_len": 5}, {"seed": "1"}],
)
def test_an_option_that_would_be_ignored_is_refused(folder, options):
    with pytest.raises(BrazeError, match=next(iter(options))):
        LLM(folder, **options)


def test_asking_for_float32_does_not_silently_give_int8(folder, monkeypatch):
    monkeypatch.setattr("braze.errors._warned", set())
    with pytest.warns(BrazeWarning, match='int8; quantization="none"'):
        LLM(folder, dtype="float32", device="cpu").close()


def test_an_error_in_a_batch_names_its_prompt(llm):
    with pytest.raises(ContextLengthError, match=r"^prompt 2: .*1300 tokens"):
        llm.generate(["a", "b", prompt_of(1300)])
    with pytest.raises(ArgumentError, match=r"^prompt 1: .*261 in logit_bias"):
        llm.generate(["a", "b"], [SamplingParams(), SamplingParams(logit_bias={261: 1})])
    with pytest.raises(BrazeError, match=r"^prompt 1: "):
        llm.chat([CHAT, [{"role": "user"}]])
    with pytest.raises(ArgumentError, match=r"^the prompt is empty"):
        llm.generate("")


def test_get_tokenizer_is_transformers_own(folder, llm):
    from transformers import AutoTokenizer

    def uses(tokenizer):
        chat = tokenizer.apply_chat_template(CHAT, tokenize=False, add_generation_prompt=True)
        tokens = tokenizer.encode(chat, add_special_tokens=False)
        names = tokenizer.eos_token_id, tokenizer.bos_token, len(tokenizer)
        return chat, tokens, tokenizer(["é", "b"]).input_ids, tokenizer.decode(tokens), names

    assert uses(llm.get_tokenizer()) == uses(AutoTokenizer.from_pretrained(folder))
    assert uses(llm.get_tokenizer())[1] == llm.prepare_chat(CHAT).token_ids
    before = llm.prepare_prompt("a long text")
    llm.get_tokenizer()("a long text", truncation=True, max_length=2)
    assert llm.prepare_prompt("a long text") == before
