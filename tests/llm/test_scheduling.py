"""A request's answer does not depend on what else the engine is doing."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from braze import LLM, SamplingParams, settings
from braze.llm.kv_cache import PAGE_SIZE
from braze.llm.page_pool import PagePool
from braze.llm.scheduler import MAX_STEP_SEQUENCES, MAX_STEP_TOKENS, Scheduler
from braze.llm.sequence import Sequence
from braze.llm.text.tokenizer import Tokenizer
from braze.llm.text.tokenizer_files import TokenizerFiles
from tests.llm.checkpoints import prompt_of

GREEDY = SamplingParams(max_tokens=12, temperature=0, ignore_eos=True)


def tokens_of(results):
    return [result.outputs[0].token_ids for result in results]


def test_alone_equals_batched(llm):
    prompts = [prompt_of(count, seed=count) for count in (1, 530, 31, 32, 33, 2, 200)]
    params = [
        replace(GREEDY, max_tokens=5 + 3 * place, temperature=place % 2, seed=place)
        for place in range(len(prompts))
    ]
    alone = [llm.generate(*pair)[0] for pair in zip(prompts, params, strict=True)]
    assert llm.generate(prompts, params) == alone


def test_more_requests_than_a_step_holds(llm):
    prompts = [prompt_of(3, seed=place % 2) for place in range(MAX_STEP_SEQUENCES + 6)]
    params = replace(GREEDY, max_tokens=3)
    answers = tokens_of(llm.generate(prompts, params))
    assert answers == tokens_of(llm.generate(prompts[:2], params)) * (len(prompts) // 2)


@pytest.mark.parametrize("paged", [True, False])
def test_a_short_cache_changes_no_answer(folder, llm, monkeypatch, paged):
    prompts = [prompt_of(20 + seed, seed) for seed in range(4)]
    params = replace(GREEDY, max_tokens=50, temperature=1, seed=1)
    expected = llm.generate(prompts, params)
    with settings.override(paged_kv=paged):
        short = LLM(folder, quantization="none", device="cpu", kv_cache_tokens=4 * PAGE_SIZE)

    release, unfinished = PagePool.release, []

    def watched(pool, sequence):
        unfinished.append(not sequence.finish_reason)
        release(pool, sequence)

    monkeypatch.setattr(PagePool, "release", watched)
    assert short.generate(prompts, params) == expected
    # A contiguous block is reserved whole, so only paging has to pre-empt.
    assert any(unfinished) == paged


@given(
    requests=st.lists(
        st.tuples(st.integers(1, 700), st.integers(1, 70), st.booleans()), min_size=1, max_size=8
    ),
    pages=st.integers(23, 40),
    paged=st.booleans(),
)
def test_every_request_finishes_and_no_page_is_shared(folder, requests, pages, paged):
    tokenizer = Tokenizer(TokenizerFiles.from_folder(folder))
    scheduler = Scheduler(PagePool(pages, paged=paged))
    sequences = [
        Sequence([0] * prompt, SamplingParams(max_tokens=new), tokenizer, pages * PAGE_SIZE)
        for prompt, new, _ in requests
    ]
    doomed = {each for each, (*_, cancel) in zip(sequences, requests, strict=True) if cancel}
    scheduler.queue += sequences
    for _ in range(2000):
        chunks = scheduler.schedule()
        if not chunks:
            break
        held = [page for sequence in sequences for page in sequence.pages]
        assert len(set(held)) == len(held) == pages - scheduler.pool.free
        assert sum(end - start for _, start, end in chunks) <= MAX_STEP_TOKENS
        for sequence, start, end in chunks:
            assert sequence.computed == start < end <= len(sequence.pages) * PAGE_SIZE
            assert paged or sequence.pages[-1] - sequence.pages[0] == len(sequence.pages) - 1
            sequence.computed = end
            if end == len(sequence.token_ids):
                sequence.token_ids.append(0)
                sequence.settle()
            if sequence in doomed and sequence.generated == 3:
                sequence.cancel()
    assert not scheduler.queue
    assert scheduler.pool.free == pages
    assert all(len(each.token_ids) == each.max_length for each in set(sequences) - doomed)
