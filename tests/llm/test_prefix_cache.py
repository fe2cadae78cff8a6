"""Prompts that start alike share pages, and no answer changes."""

import torch

from braze import LLM, SamplingParams
from braze.llm.cache import sizing
from braze.llm.cache.manager import SequenceCache
from braze.llm.cache.spec import PAGE_SIZE, CacheSize, Retention
from tests.llm.checkpoints import random_tokens

PARAMS = SamplingParams(max_tokens=40, seed=0, ignore_eos=True, logprobs=1)
PREFIX = random_tokens(1000)


def load(folder, **options):
    return LLM(folder, quantization="none", device="cpu", **options)


def ask(llm, tokens, params=PARAMS):
    return llm.generate({"prompt_token_ids": tokens}, params)[0]


def computed(plans):
    """The tokens of each step."""
    return [sum(len(chunk.token_ids) for chunk in plan.chunks) for plan in plans]


def test_a_hit_skips_the_work_and_changes_no_bit(folder, plans):
    cached, plain = (
        load(folder, speculative_config={"method": "none"}),
        load(folder, enable_prefix_caching=False),
    )
    turn = PREFIX + ask(cached, PREFIX).outputs[0].token_ids
    for tokens, hit in (
        ([*PREFIX, 1, 2], 992),
        (PREFIX[:64], 32),
        ([*turn, 7], 1024),
        (PREFIX[:500] + PREFIX[501:], 480),
        (PREFIX[32:], 0),
    ):
        plans.clear()
        result = ask(cached, tokens)
        assert (result.num_cached_tokens, sum(computed(plans))) == (hit, len(tokens) - hit + 39)
        assert result == ask(plain, tokens)
    assert ask(plain, PREFIX).num_cached_tokens == 0
    assert cached.logits(PREFIX[:70]).equal(plain.logits(PREFIX[:70]))


def test_the_choices_of_a_request_compute_their_prompt_once(folder, plans):
    cached, plain = load(folder), load(folder, enable_prefix_caching=False)
    params = SamplingParams(n=4, max_tokens=1, seed=0, logprobs=1)
    plans.clear()
    result = ask(cached, PREFIX[:100], params)
    assert computed(plans) == [100 + 3 * 4]
    assert result == ask(plain, PREFIX[:100], params)


def test_the_least_recently_used_prefix_goes_first_and_from_its_end(folder):
    llm = load(folder, kv_cache_tokens=6 * PAGE_SIZE)
    one = SamplingParams(max_tokens=1)
    a, b, c = (random_tokens(2 * PAGE_SIZE + 1, seed) for seed in range(3))
    hits = [ask(llm, tokens, one).num_cached_tokens for tokens in (a, b, a, c, a, b)]
    assert hits == [0, 0, 64, 0, 64, 32]


def test_a_salt_keeps_prefixes_apart(folder):
    llm, hits = load(folder), []
    prompt = llm.prepare_prompt({"prompt_token_ids": PREFIX[:70]})
    for salt in (b"a", b"b", b"", b"a"):
        request = llm.new_request(prompt, SamplingParams(max_tokens=1), salt)
        llm._finish(request.sequences)
        hits.append(request.output().num_cached_tokens)
    assert hits == [0, 0, 0, 64]


def test_agents_that_take_turns_keep_their_prefixes(folder):
    llm, one = load(folder), SamplingParams(max_tokens=1)
    prompts = [random_tokens(1025, seed) for seed in range(10)]
    hits = [ask(llm, tokens, one).num_cached_tokens for tokens in prompts * 2]
    assert hits == [0] * 10 + [1024] * 10


def test_idle_pages_stop_spreading_when_memory_runs_short(monkeypatch):
    free, touched = 10**9, set()
    monkeypatch.setattr(sizing, "free_bytes", lambda _: free)
    capacity, cpu = sizing.Capacity(None, None, True), torch.device("cpu")
    manager = sizing.new_manager([Retention()], CacheSize(3200, 0), cpu, capacity)
    for seed in range(30):
        free = 10**9 if seed < 3 else 10**8
        cache = SequenceCache(random_tokens(100, seed), 999, (), b"")
        assert manager.reserve(cache, 0, 100)
        manager.commit(cache, 100)
        touched.update(cache.tables[0].values())
        manager.truncate(cache, 0)
    assert touched == set(range(10))
