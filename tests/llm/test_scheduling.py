"""A request's answer does not depend on what else the engine is doing."""

from dataclasses import replace

import pytest

from braze import LLM, SamplingParams, settings
from braze.llm.cache.spec import PAGE_SIZE
from braze.llm.engine.pace import Pace
from braze.llm.engine.plan import Chunk
from braze.llm.limits import MAX_STEP_SEQUENCES, MAX_STEP_TOKENS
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
def test_a_short_cache_changes_no_answer(folder, llm, paged):
    prompts = [prompt_of(20 + seed, seed) for seed in range(4)]
    params = replace(GREEDY, max_tokens=50, temperature=1, seed=1)
    expected = llm.generate(prompts, params)
    with settings.override(paged_kv=paged):
        short = LLM(folder, quantization="none", device="cpu", kv_cache_tokens=4 * PAGE_SIZE)

    assert short.generate(prompts, params) == expected
    # A contiguous block is reserved whole, so only paging has to pre-empt.
    assert bool(short.engine.stats().preemptions) == paged


@pytest.fixture
def submit(folder):
    """Queues a request on an engine that computes 200 tokens a second."""
    with LLM(folder, quantization="none", device="cpu", kv_cache_tokens=8192) as llm:
        llm.engine.scheduler.speculator = None  # These tests count tokens by steps.
        pace = llm.engine.scheduler.pace
        pace.observe([Chunk(0, 0, [0] * 200, "prefill", [])], 1.0)
        pace.observe = lambda *_: None

        def submit(length, seed=0, **options):
            params = SamplingParams(**{"max_tokens": None, "ignore_eos": True} | options)
            request = llm.new_request(llm.prepare_prompt(prompt_of(length, seed)), params)
            llm.engine.add(request.sequences)
            return request.sequences

        submit.step = llm.engine.step
        submit.stats = llm.engine.stats
        submit.scheduler = llm.engine.scheduler
        yield submit


@pytest.mark.parametrize("stages", [1, 2, 4])
def test_a_short_request_and_a_stream_go_on_beside_a_long_prompt(submit, plans, stages):
    submit.scheduler._stages = stages
    [stream] = submit(3)
    submit.step()
    [long] = submit(1200, seed=1)
    submit.step()
    [short] = submit(10, seed=2)
    submit.step()
    assert (stream.generated, long.generated, short.generated) == (3, 0, 1)
    assert max(sum(len(chunk.token_ids) for chunk in plan.chunks) for plan in plans) < 64


def test_short_requests_cannot_starve_a_long_prompt(submit):
    [long] = submit(600)
    for seed in range(1, 600 // 16 + 2):
        submit(30, seed, max_tokens=1)
        submit.step()
    assert long.generated


@pytest.mark.parametrize(("requests", "n"), [(4, 16), (1, 200), (100, 1)])
def test_a_newcomer_gets_a_place_in_a_full_step(submit, requests, n):
    earlier = [sequence for _ in range(requests) for sequence in submit(1, n=n)]
    while sum(bool(each.generated) for each in earlier) < max(MAX_STEP_SEQUENCES, requests):
        submit.step()
    [newcomer] = submit(5, max_tokens=4)
    firsts = [each.generated for each in earlier[::n]]
    for _ in range(8):
        submit.step()
    assert newcomer.finish_reason == "length"
    assert all(
        each.generated >= before + 4 for each, before in zip(earlier[::n], firsts, strict=True)
    )


def test_a_newcomer_takes_pages_from_a_request_that_holds_them_all(submit):
    hoard = submit(1, n=60)
    while not submit.stats().preemptions:
        submit.step()
    [newcomer] = submit(20, max_tokens=1)
    submit.step()
    assert newcomer.generated
    assert not any(each.finish_reason for each in hoard)


def test_a_prompt_with_no_room_blocks_nobody_and_preempts_only_when_that_helps(submit):
    older = [submit(1180, seed, max_tokens=60)[0] for seed in range(6)]
    submit.scheduler.pace._seconds_per_cost = 1e-6
    while not older[-1].generated:
        submit.step()
    choices = submit(1, n=4, max_tokens=9)
    submit.step()
    [large], [small] = submit(1200, seed=7, max_tokens=1), submit(5, max_tokens=1)
    submit.step()
    assert (large.cache.length, small.generated) == (0, 1)
    while not large.finish_reason:
        submit.step()
    assert all(each.finish_reason for each in choices)
    assert submit.stats().preemptions == 0


def test_a_prompt_that_goes_on_from_a_long_prefix_pays_for_its_position(submit, plans, monkeypatch):
    monkeypatch.setattr("braze.llm.engine.pace._ATTENTION_PARITY", 32)
    [earlier] = submit(700, max_tokens=1)
    while not earlier.finish_reason:
        submit.step(offline=True)
    submit.scheduler.pace._seconds_per_cost = 0.3 / 600
    submit(10, seed=1), submit(1200)
    submit.step()
    assert [(each.start, len(each.token_ids)) for each in plans[-1].chunks] == [(0, 10), (672, 32)]


def test_an_offline_request_that_is_alone_takes_whole_steps(submit, plans):
    submit(1200)
    submit.step(offline=True)
    submit.step()
    assert [len(plan.chunks[0].token_ids) for plan in plans] == [MAX_STEP_TOKENS, 128]


def test_steps_shorten_as_the_context_grows():
    pace = Pace()
    pace.observe([Chunk(0, 0, [0] * 512, "prefill", [])], 0.5)
    assert [pace.tokens(0.3, position) for position in (0, 8000, 10**6)] == [307, 104, 32]
