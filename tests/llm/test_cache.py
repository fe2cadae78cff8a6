"""The cache manager and the scheduler, over every kind of pool."""

from itertools import takewhile
from operator import not_

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from braze import LLM, SamplingParams
from braze.llm.cache import sizing
from braze.llm.cache.manager import CacheManager
from braze.llm.cache.sequence_cache import SequenceCache
from braze.llm.cache.spec import PAGE_SIZE, CacheSize, Retention
from braze.llm.engine.plan import ChunkResult, StepResult
from braze.llm.engine.scheduler import Scheduler
from braze.llm.engine.sequence import Prompt, Sequence
from braze.llm.engine.speculation.speculator import Speculator
from braze.llm.limits import MAX_STEP_TOKENS
from tests.llm.checkpoints import load_oracle, oracle_logits, random_tokens, write_checkpoint
from tests.llm.test_speculation import drafting

FULL, WINDOW, RECURRENT = Retention(), Retention(window=40), Retention(is_recurrent=True)


class Memory:
    """Stands in for a runner, on the plans alone. An entry is the tokens that led up to it."""

    def __init__(self, pools):
        self.pools, self.tables, self.entries = pools, {}, {}

    def run(self, step):
        work = [
            (each, bytes(s.token_ids[: each.start] + each.token_ids))
            for each, s in zip(step.plan.chunks, step.sequences, strict=True)
        ]
        for chunk, _ in work:
            if chunk.admission is not None:
                self.tables[chunk.slot] = {}
            self.tables[chunk.slot].update({(pool, n): page for pool, n, page in chunk.new_pages})
        for pool, retention in enumerate(self.pools):
            (self.recur if retention.is_recurrent else self.attend)(pool, retention, work)
        results = []
        for chunk, tokens in work:
            if chunk.draws:  # Every answer is all zeros.
                accepted = [ChunkResult(0) for _ in takewhile(not_, tokens[chunk.known_end :])]
                results.append(ChunkResult(0, accepted=accepted))
        return StepResult(results)

    def page(self, pool, chunk, position):
        return pool, self.tables[chunk.slot][pool, position // PAGE_SIZE]

    def attend(self, pool, retention, work):
        for chunk, tokens in work:
            for at in range(chunk.start, chunk.end):
                self.entries[self.page(pool, chunk, at), at % PAGE_SIZE] = tokens[: at + 1]
        for chunk, tokens in work:
            first = max(chunk.start - (retention.window or chunk.end) + 1, 0)
            for at in (first, *range(chunk.end - 1, first, -31)):
                assert self.entries[self.page(pool, chunk, at), at % PAGE_SIZE] == tokens[: at + 1]

    def recur(self, pool, _, work):
        targets = [
            (pool, chunk.states[1]) if chunk.states else self.page(pool, chunk, chunk.end - 1)
            for chunk, _ in work
        ]
        assert len(set(targets)) == len(targets)
        for (chunk, tokens), own in zip(work, targets, strict=True):
            if chunk.start:
                source = self.page(pool, chunk, chunk.start - 1)
                assert not chunk.states or source == (pool, chunk.states[0])
                assert source == own or source not in targets
                assert self.entries[source] == tokens[: chunk.start]
        self.entries.update(
            zip(targets, (tokens[: each.end] for each, tokens in work), strict=True)
        )


@settings(max_examples=60)
@given(
    requests=st.lists(
        st.tuples(
            st.lists(st.integers(0, 1), max_size=19),  # the prompt's pages
            st.integers(1, 70),  # new tokens
            st.integers(1, 3),  # sequences
            st.integers(0, 30),  # steps before it arrives
            st.booleans(),  # whether it is cancelled
        ),
        min_size=1,
        max_size=8,
    ),
    pools=st.lists(st.sampled_from([FULL, WINDOW, RECURRENT]), unique=True),
    pages=st.integers(22, 30),
    prefix_caching=st.booleans(),
    may_grow=st.booleans(),
    paged=st.booleans(),
    stages=st.integers(1, 3),
    drafts=st.sampled_from([0, 3, 15]),
)
def test_every_sequence_finishes_and_reads_only_its_own_past(
    llm, requests, pools, pages, prefix_caching, may_grow, paged, stages, drafts
):
    pools = [each for each in pools if paged or each != WINDOW]
    manager = CacheManager(
        pools,
        CacheSize(pages * PAGE_SIZE, 4),
        prefix_caching=prefix_caching,
        paged=paged,
        may_grow=lambda: may_grow,
    )
    speculator = Speculator(manager, drafts, llm.tokenizer.token_bytes) if drafts else None
    scheduler = Scheduler(manager, stages, speculator)
    memory, everyone, doomed, in_flight = Memory(pools), [], set(), []

    def advance():
        with drafting(lambda tokens: [0] * (len(tokens) % 19) + [1] * (len(tokens) % 2)):
            step = scheduler.schedule(offline=False)
        is_idle = not (step.sequences or in_flight)
        assert not (is_idle and scheduler.queued) or any(each.finish_reason for each in doomed)
        assert sum(len(each.token_ids) for each in step.plan.chunks) <= MAX_STEP_TOKENS
        for number, pool in enumerate(manager.pools.values()):
            tables = [list(s.cache.tables[number].values()) for s in everyone if s.cache.tables]
            held = {page for table in tables for page in table}
            if pools[number].is_recurrent:
                held |= {s.cache.draft_state for s in everyone} - {None}
            assert pool.free == pool.size - len(held)
            assert not pool.contiguous or all(t[-1] - t[0] == len(t) - 1 for t in tables)
        if step.sequences:
            in_flight.append((step, memory.run(step)))
        if in_flight and (len(in_flight) == stages or not step.sequences):
            scheduler.complete(*in_flight.pop(0), seconds=0.5)
        for sequence in doomed:
            if sequence.generated >= 3:
                sequence.cancel()

    for blocks, new, count, delay, is_doomed in requests:
        for _ in range(delay):
            advance()
        prompt = Prompt(None, [token for token in blocks for _ in range(PAGE_SIZE)] + [0])
        params = SamplingParams(max_tokens=new)
        sequences = [Sequence(prompt, params, llm.tokenizer, 999) for _ in range(count)]
        everyone += sequences
        doomed.update(sequences * is_doomed)
        scheduler.add(sequences)
    for _ in range(5000):
        if scheduler.queued:
            advance()
    assert (scheduler.requests, manager.usage, manager.admitted) == ([], 0, 0)
    assert all(len(each.token_ids) == each.max_length for each in set(everyone) - doomed)


@pytest.mark.parametrize(
    ("pools", "length", "kept"),
    [
        ([FULL], 98, 98),
        ([FULL], 90, 64),  # That page is full, so another sequence may be reading it.
        ([FULL, WINDOW], 97, 97),
        ([FULL, WINDOW], 64, 0),
        ([FULL, RECURRENT], 100, 100),
        ([FULL, RECURRENT], 99, 0),
    ],
)
def test_truncating_keeps_what_every_layer_can_go_on_from(pools, length, kept):
    manager = CacheManager(pools, CacheSize(1024, 4))
    cache = SequenceCache(random_tokens(100), 999, (), b"")
    manager.reserve(cache, 0, 100)
    manager.commit(cache, 100)
    manager.truncate(cache, length)
    assert cache.length == kept
    assert manager.pools[FULL].free == 32 - len(FULL.reads(kept))


class Conversations:
    """Requests in turn, through the scheduler alone. Each answer is all zeros."""

    def __init__(self, tokenizer, pools, states=16):
        self.scheduler = Scheduler(CacheManager(pools, CacheSize(2**16, states)))
        self.tokenizer, self.memory = tokenizer, Memory(pools)

    def start(self, tokens, answer=1, count=1, continues_turn=False):
        prompt = Prompt(None, tokens, continues_turn=continues_turn)
        params = SamplingParams(max_tokens=answer)
        request = [Sequence(prompt, params, self.tokenizer, 2**16) for _ in range(count)]
        self.scheduler.add(list(request))
        return request

    def finish(self, request):
        """The tokens that the prefix cache spared each sequence."""
        while not all(each.finish_reason for each in request):
            step = self.scheduler.schedule(offline=True)
            self.scheduler.complete(step, self.memory.run(step), seconds=0.1)
        return [each.cached_tokens for each in request]

    def ask(self, tokens, answer=1, continues_turn=False):
        return self.finish(self.start(tokens, answer, continues_turn=continues_turn))[0]


def words(count, seed):
    return [1 + token % 255 for token in random_tokens(count, seed)]


HYBRIDS = pytest.mark.parametrize(
    "pools", [[FULL, RECURRENT], [FULL, WINDOW]], ids=["state", "window"]
)


@HYBRIDS
@pytest.mark.parametrize("length", [5, 64, 65, 67, 1100])
def test_a_later_turn_computes_at_most_a_page_before_its_new_tokens(llm, pools, length):
    chats, prompt, answer = Conversations(llm.tokenizer, pools), words(length, 0), 640 - length % 32
    chats.ask(prompt, answer)
    chats.ask(words(8000, 1), 600)  # Another agent passes more pages than either pool has.
    whole, trimmed, without_reasoning = (
        prompt + [0] * answer,
        prompt + [0] * (answer - 34),
        prompt[:-4],
    )
    for kept in (whole, trimmed, without_reasoning):
        assert len(kept) - chats.ask(kept + words(3, 2)) <= PAGE_SIZE


@HYBRIDS
def test_a_turn_of_many_tool_calls_can_lose_its_reasoning(llm, pools):
    chats, question = Conversations(llm.tokenizer, pools, states=8), words(290, 0)
    history = question
    for number in range(60):
        hit = chats.ask(history, 40, continues_turn=number > 0)
        assert not number or len(history) - hit <= 100 + PAGE_SIZE
        history = history + [0] * 40 + words(100, number)
    assert chats.ask(question[:-4] + words(50, 99)) == 256


def test_a_long_answer_keeps_its_prompt_while_other_requests_pass(llm):
    chats, question = Conversations(llm.tokenizer, [FULL, RECURRENT]), words(290, 0)
    slow = chats.start(question, 900)
    for seed in range(1, 20):
        chats.ask(words(100, seed), 40)
    chats.finish(slow)
    assert chats.ask(question[:-4] + words(50, 99)) == 256


def test_the_fewest_states_keep_both_the_prompt_and_the_answer(llm):
    for kept, hit in ((286, 256), (490, 480)):
        chats, question = Conversations(llm.tokenizer, [FULL, RECURRENT], states=4), words(290, 0)
        chats.ask(question, 200)
        assert chats.ask((question + [0] * 200)[:kept] + words(50, 99)) == hit


def test_choices_wait_for_the_state_of_their_prompt(llm):
    chats = Conversations(llm.tokenizer, [FULL, RECURRENT])
    assert chats.finish(chats.start(words(100, 0), count=4)) == [0, 96, 96, 96]


@HYBRIDS
def test_where_two_requests_parted_the_next_goes_on(llm, pools):
    chats, system = Conversations(llm.tokenizer, pools), words(1300, 0)
    hits = [chats.ask(system + words(300, seed)) for seed in (1, 2, 3)]
    assert hits == [0, 1024 if RECURRENT in pools else 1280, 1280]


def test_an_answer_leaves_few_snapshots(llm):
    chats = Conversations(llm.tokenizer, [FULL, RECURRENT], states=100)
    chats.ask(words(50, 0), 900)
    assert len({key for key in chats.memory.entries if key[0] == 1}) <= 5


@pytest.mark.parametrize("state_bytes", [160e3, 75e6])
def test_states_are_counted_by_their_size_and_leave_room_for_the_context(monkeypatch, state_bytes):
    monkeypatch.setattr(sizing, "free_bytes", lambda _: 12 * 10**9)
    pools = {FULL: 2**20, RECURRENT: int(state_bytes)}
    size = sizing.cache_size(pools, torch.device("cpu"), 2**18, sizing.Capacity(None, None, True))
    assert size.states == (512 if state_bytes < 1e6 else 26)
    assert size.tokens > 120_000
    assert 5.99e9 < sum(each.pool_size(size) * nbytes for each, nbytes in pools.items()) <= 6e9


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    fields = {
        "model_type": "mistral",
        "architectures": ["MistralForCausalLM"],
        "sliding_window": 40,
    }
    return write_checkpoint(tmp_path_factory.mktemp("windowed"), **fields)


def test_a_windowed_layer_frees_the_keys_that_have_left_its_window(windowed, dictate):
    tokens = random_tokens(900)
    expected = oracle_logits(load_oracle(windowed), tokens)
    with LLM(windowed, quantization="none", device="cpu", kv_cache_tokens=1024) as llm:
        for _, tensors in llm.engine._runner._caches:  # What is freed may come to hold anything.
            with torch.inference_mode():
                [each.fill_(torch.nan) for each in tensors]
        for hit in (0, 672):
            stream = llm.stream({"prompt_token_ids": tokens[:700]}, SamplingParams(ignore_eos=True))
            next(stream)
            assert stream.result().num_cached_tokens == hit
            assert llm.engine.stats().cache_usage <= 3 / 32
            stream.close()
        _, logits = dictate(llm, tokens[:700], tokens[700:])
        torch.testing.assert_close(logits, expected[699:-1], atol=0.02, rtol=0)

        # Each of these would need most of the cache, if it kept its keys.
        prompts = [{"prompt_token_ids": random_tokens(10, seed)} for seed in range(8)]
        llm.generate(prompts, SamplingParams(max_tokens=600, ignore_eos=True))
        assert llm.engine.stats().preemptions == 0
