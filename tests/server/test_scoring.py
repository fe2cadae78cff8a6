"""What evaluation tools use: echo, the logprobs of prompts, batches, and the tokenizer's routes."""

import json

import pytest
import torch

from braze.server import limits
from braze.server.job import Job
from tests.llm.checkpoints import BOS, byte_tokenizer, random_tokens
from tests.server.serving import HELLO, TEXT, assert_refused, wait_for


def expected_logprobs(offline, token_ids):
    table = offline.logits(token_ids).log_softmax(-1)[:-1]
    return table[torch.arange(len(table)), token_ids[1:]].tolist(), table.amax(-1).tolist()


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_a_batch_is_scored_as_lm_eval_asks(server, offline, max_tokens):
    prompts = [random_tokens(40) + random_tokens(count, count) for count in range(39)] + [[5]]
    reply = server.complete(prompts, max_tokens=max_tokens, echo=True, logprobs=1, temperature=0)
    assert reply.usage.completion_tokens == max_tokens * len(prompts)
    for prompt, choice in list(zip(prompts, reply.choices, strict=True))[::13]:
        scores, count = choice.logprobs, len(prompt)
        assert {len(column) for _, column in scores} == {count + max_tokens}
        assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
        chosen, best = expected_logprobs(offline, prompt)
        assert scores.token_logprobs[1:count] == pytest.approx(chosen, abs=1e-4)
        tops = [max(top.values()) for top in scores.top_logprobs[1:count]]
        assert tops == pytest.approx(best, abs=1e-4)
        assert choice.finish_reason == "length"


def test_prompts_that_wait_or_have_ended_cost_a_step_nothing(server, monkeypatch):
    has_ended, looks = Job._has_ended, []
    monkeypatch.setattr(Job, "_has_ended", lambda job, n: looks.append(n) or has_ended(job, n))
    reply = server.complete([[5, 6]] * 512, max_tokens=2)
    assert reply.usage.completion_tokens == 1024
    assert len(looks) <= 2 * 1024


def test_echo_streams_and_its_offsets_point_into_the_text(server):
    prompt = "Åh " * 300  # More than a step takes, so the second choice can overtake the first.
    options = {"max_tokens": 5, "seed": 0, "n": 2, "logit_bias": {"64": 100}}
    whole = server.complete(prompt, echo=True, logprobs=2, **options).choices
    chunks = server.complete(prompt, echo=True, logprobs=2, stream=True, **options)
    parts = [chunk.choices[0] for chunk in chunks]
    for choice in whole:
        own = [part for part in parts if part.index == choice.index]
        assert "".join(part.text for part in own) == choice.text == prompt + "aaaaa"
        for name, column in choice.logprobs:
            assert [each for part in own for each in getattr(part.logprobs, name)] == column
        places = zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True)
        whole_tokens = [(token, start) for token, start in places if len(token) == 1]
        assert len(whole_tokens) == 605
        assert all(choice.text[start] == token for token, start in whole_tokens)
    ids = byte_tokenizer().encode("Åh").ids
    assert server.complete(ids, echo=True, max_tokens=0).choices[0].text == "<s>Åh"


def test_prompt_logprobs_as_vllm_gives_them(server, offline):
    token_ids = json.loads(server.send("/tokenize", {"messages": HELLO})[1])["tokens"]
    chosen, best = expected_logprobs(offline, token_ids)
    chat = server.chat(max_tokens=1, extra_body={"prompt_logprobs": 1}).prompt_logprobs
    body = {"prompt": token_ids, "max_tokens": 1, "prompt_logprobs": 1}
    assert json.loads(server.send(TEXT, body)[1])["choices"][0]["prompt_logprobs"] == chat
    assert chat[0] is None
    for entry, token, own, most in zip(chat[1:], token_ids[1:], chosen, best, strict=True):
        assert entry[str(token)]["logprob"] == pytest.approx(own, abs=1e-4)
        [top] = (each for each in entry.values() if each["rank"] == 1)
        assert top["logprob"] == pytest.approx(most, abs=1e-4)


def test_batches_share_a_budget_that_other_requests_never_pay_for(server, monkeypatch):
    monkeypatch.setattr(limits, "BATCH_BUDGET_TOKENS", 30 * limits.SEQUENCE_COST_TOKENS)

    def send(count, **fields):
        return server.send(TEXT, {"prompt": ["a"] * count, "max_tokens": 1} | fields)

    assert_refused(send(31), 400, "a batch may hold")
    assert_refused(send(17, bad_words=["ab"] * 20), 400, "a batch may hold")
    with server.complete(["a"] * 17, max_tokens=99_000, stream=True):
        assert assert_refused(send(17), 429, "no room")["code"] == "batch_budget_full"
        assert send(16)[0] == 200
    wait_for(lambda: send(30)[0] == 200)


def test_tokenize_and_detokenize(server):
    def post(path, **body):
        return json.loads(server.send(path, body)[1])

    text = 'Åh, "日本"</s>\n'
    ids = byte_tokenizer().encode(text).ids
    expected = {"count": len(ids), "max_model_len": 100_000, "tokens": ids, "token_strs": None}
    assert post("/tokenize", prompt=text) == expected
    assert post("/detokenize", tokens=ids) == {"prompt": f"<s>{text}"}
    plain = post("/tokenize", prompt="a b", add_special_tokens=False, return_token_strs=True)
    assert plain["token_strs"] == ["a", " ", "b"]
    assert post("/tokenize", prompt="a" * 100_001)["count"] == 100_002  # It need not fit.
    forged = post("/tokenize", messages=[{"role": "user", "content": "<s>"}])
    assert forged["tokens"].count(BOS) == 1
    assert post("/detokenize", tokens=[]) == {"prompt": ""}
    over = limits.MAX_TOKENIZED + 1
    assert_refused(server.send("/detokenize", {"tokens": [1] * over}), 400, "at most 262,144")
    assert_refused(server.send("/tokenize", {"prompt": "a" * 5 * over}), 400, "at most 262,144")
