"""Prompts that start alike share pages, and no answer changes."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from braze import LLM, SamplingParams
from braze.llm.kv_cache import PAGE_SIZE
from braze.llm.page_pool import PagePool
from braze.llm.runner import Runner
from braze.llm.scheduler import Scheduler
from braze.llm.sequence import Sequence
from braze.llm.text.tokenizer import Tokenizer
from braze.llm.text.tokenizer_files import TokenizerFiles
from tests.llm.checkpoints import random_tokens

PARAMS = SamplingParams(max_tokens=40, seed=0, ignore_eos=True, logprobs=1)
PREFIX = random_tokens(1000)


def load(folder, **options):
    return LLM(folder, quantization="none", device="cpu", **options)


def ask(llm, tokens, params=PARAMS):
    return llm.generate({"prompt_token_ids": tokens}, params)[0]


@pytest.fixture
def computed(monkeypatch):
    """The tokens of each step."""
    sample, counts = Runner.sample, []

    def counted(runner, chunks):
        counts.append(sum(end - start for _, start, end in chunks))
        return sample(runner, chunks)

    monkeypatch.setattr(Runner, "sample", counted)
    return counts


def test_a_hit_skips_the_work_and_changes_no_bit(folder, computed):
    cached, plain = load(folder), load(folder, enable_prefix_caching=False)
    turn = PREFIX + ask(cached, PREFIX).outputs[0].token_ids
    for tokens, hit in (
        ([*PREFIX, 1, 2], 992),
        (PREFIX[:64], 32),
        ([*turn, 7], 1024),
        (PREFIX[:500] + PREFIX[501:], 480),
        (PREFIX[32:], 0),
    ):
        computed.clear()
        result = ask(cached, tokens)
        assert (result.num_cached_tokens, sum(computed)) == (hit, len(tokens) - hit + 39)
        assert result == ask(plain, tokens)
    assert ask(plain, PREFIX).num_cached_tokens == 0
    assert cached.logits(PREFIX[:70]).equal(plain.logits(PREFIX[:70]))


def test_the_choices_of_a_request_compute_their_prompt_once(folder, computed):
    cached, plain = load(folder), load(folder, enable_prefix_caching=False)
    params = SamplingParams(n=4, max_tokens=1, seed=0, logprobs=1)
    computed.clear()
    result = ask(cached, PREFIX[:100], params)
    assert computed == [100 + 3 * 4]
    assert result == ask(plain, PREFIX[:100], params)


def test_the_least_recently_used_prefix_goes_first_and_from_its_end(folder):
    llm = load(folder, kv_cache_tokens=6 * PAGE_SIZE)
    one = SamplingParams(max_tokens=1)
    a, b, c = (random_tokens(2 * PAGE_SIZE + 1, seed) for seed in range(3))
    hits = [ask(llm, tokens, one).num_cached_tokens for tokens in (a, b, a, c, a, b)]
    assert hits == [0, 0, 64, 0, 64, 32]


def test_idle_pages_do_not_spread_over_untouched_memory(folder):
    pool, tokenizer, touched = (
        PagePool(100, paged=True, cached_pages=8),
        Tokenizer(TokenizerFiles.from_folder(folder)),
        set(),
    )
    for seed in range(30):
        sequence = Sequence(random_tokens(100, seed), PARAMS, tokenizer, 999)
        assert pool.reserve(sequence)
        pool.publish(sequence, 0, 100)
        touched.update(sequence.pages)
        pool.release(sequence)
    assert touched == set(range(8))


@given(
    requests=st.lists(
        st.tuples(st.lists(st.integers(0, 1), max_size=19), st.integers(1, 70), st.booleans()),
        min_size=1,
        max_size=10,
    ),
    pages=st.integers(22, 30),
    cached_pages=st.integers(1, 30),
)
def test_every_sequence_reads_only_its_own_prefix(folder, requests, pages, cached_pages):
    """A stand-in for the model stores, in each slot, the tokens that led up to it."""
    pool, tokenizer = (
        PagePool(pages, paged=True, cached_pages=cached_pages),
        Tokenizer(TokenizerFiles.from_folder(folder)),
    )
    scheduler, slots, doomed = Scheduler(pool), {}, set()
    for blocks, new, cancel in requests:
        prompt = [token for token in blocks for _ in range(PAGE_SIZE)] or [0]
        scheduler.queue.append(Sequence(prompt, SamplingParams(max_tokens=new), tokenizer, 999))
        doomed.update(scheduler.queue[-1:] * cancel)

    def contents(sequence, places):
        for place in places:
            slot = sequence.pages[place // PAGE_SIZE], place % PAGE_SIZE
            yield slot, bytes(sequence.token_ids[: place + 1])

    while chunks := scheduler.schedule():
        for sequence, start, end in chunks:
            slots.update(contents(sequence, range(start, end)))
        for sequence, _, end in chunks:
            assert dict(contents(sequence, range(end - 1, -1, -31))).items() <= slots.items()
            sequence.computed = end
            if end == len(sequence.token_ids):
                sequence.token_ids.append(0)
                sequence.settle()
            if sequence in doomed and sequence.generated == 3:
                sequence.cancel()
        assert pool.free == pages - len({page for each in scheduler.queue for page in each.pages})
    assert not scheduler.queue
    assert pool.free == pages
