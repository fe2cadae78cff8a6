"""A device that runs out of memory, as PyTorch, a driver and BLAS each report it."""

import weakref

import pytest
import torch

import braze
from braze.errors import OutOfMemoryError, RankError, StepMemoryError
from braze.llm.engine import loader
from braze.llm.engine.runner import Runner
from braze.llm.engine.speculation.speculator import Speculator
from braze.llm.pooling.engine import EncoderRunner
from tests.llm.checkpoints import prompt_of, write_checkpoint
from tests.pooling.models import write_transformer

GREEDY = braze.SamplingParams(max_tokens=5, temperature=0, ignore_eos=True)
OPTIONS = {"quantization": "none", "device": "cpu"}
REPORTS = [
    (torch.OutOfMemoryError, "Tried to allocate 2.00 GiB"),
    (RuntimeError, "Triton Error [CUDA]: out of memory"),
    (RuntimeError, "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def llm(folder):
    with braze.LLM(folder, **OPTIONS) as llm:
        yield llm


def fail_steps(monkeypatch, when, kind=torch.OutOfMemoryError, message=""):
    """After the step has written to the cache."""
    compute = Runner.compute

    def failing(runner, plan):
        computed = compute(runner, plan)
        if when(plan):
            raise kind(message)
        return computed

    monkeypatch.setattr(Runner, "compute", failing)


def tokens(results):
    return [each.outputs[0].token_ids for each in results]


@pytest.mark.parametrize(("kind", "message"), REPORTS)
def test_a_step_ends_its_largest_request_and_the_others_go_on(llm, monkeypatch, kind, message):
    prompts = [prompt_of(length, seed=len(message) + length) for length in (5, 90, 9)]
    with monkeypatch.context() as patch:
        fail_steps(patch, lambda plan: plan.rows[0] > 50, kind, message)
        with pytest.raises(StepMemoryError, match=r"prompt 1: .*smaller kv_cache_tokens") as caught:
            llm.generate(prompts, GREEDY)
    first, _, last = tokens(llm.generate(prompts, GREEDY))
    assert tokens(caught.value.results) == [first, [], last]
    assert isinstance(caught.value, MemoryError)
    assert llm.engine.stats().cache_usage == 0


def test_a_lasting_shortage_ends_every_request_and_frees_the_graphs(llm, monkeypatch):
    prompts = [prompt_of(3), prompt_of(4)]
    expected = tokens(llm.generate(prompts, GREEDY))
    graphs = weakref.WeakSet(llm.engine._runner._graphs.values())
    assert graphs
    with monkeypatch.context() as patch:
        fail_steps(patch, lambda plan: True)
        with pytest.raises(StepMemoryError) as caught:
            llm.generate(prompts, GREEDY)
    assert [each.outputs[0].finish_reason for each in caught.value.results] == ["error"] * 2
    assert not graphs
    assert tokens(llm.generate(prompts, GREEDY)) == expected


@pytest.mark.parametrize(
    ("kind", "message"), [(RuntimeError, "an illegal access"), (RankError, "rank 1: out of memory")]
)
def test_errors_that_no_step_recovers_from_are_raised(llm, monkeypatch, kind, message):
    fail_steps(monkeypatch, lambda plan: True, kind, message)
    with pytest.raises(kind, match=message):
        llm.generate(prompt_of(3), GREEDY)


def test_loading_gives_advice_and_holds_nothing_afterwards(folder, monkeypatch):
    models = []

    def no_room(model, *_):
        models.append(weakref.ref(model))
        raise torch.OutOfMemoryError("Tried to allocate 2.00 GiB")

    monkeypatch.setattr(loader, "Runner", no_room)
    with pytest.raises(OutOfMemoryError, match=r"while the model loaded.*int4") as caught:
        braze.LLM(folder, **OPTIONS)
    assert caught.value.__traceback__  # A caller that tries again in its handler still has this.
    assert [each() for each in models] == [None]


def exhaust(*_, **__):
    """PyTorch's own error on the CPU."""
    torch.zeros(1 << 60, dtype=torch.uint8)


def test_a_model_that_has_no_room_for_its_first_step_does_not_load(folder, monkeypatch):
    fail_steps(monkeypatch, exhaust)
    with pytest.raises(OutOfMemoryError, match=r"first step.*smaller kv_cache_tokens"):
        braze.LLM(folder, **OPTIONS)


def test_logits_that_do_not_fit_give_advice(llm, monkeypatch):
    expected = llm.logits([1, 2, 3])
    with monkeypatch.context() as patch:
        patch.setattr(torch, "empty", exhaust)
        with pytest.raises(OutOfMemoryError, match=r"logits of 3 tokens.*prompt_logprobs"):
            llm.logits([1, 2, 3])
    assert llm.logits([1, 2, 3]).equal(expected)


def test_a_drafters_shortage_spares_those_that_wait_and_frees_its_graphs(folder, monkeypatch):
    options = {"speculative_config": {"model": folder}, "kv_cache_tokens": 96, **OPTIONS}
    with braze.LLM(folder, **options) as llm:
        graphs = weakref.WeakSet(llm.engine.scheduler.speculator.drafter._runner._graphs.values())
        assert graphs
        monkeypatch.setattr(Speculator, "add_drafts", lambda *_: monkeypatch.undo() or exhaust())
        with pytest.raises(StepMemoryError) as caught:  # The cache holds one at a time.
            llm.generate([prompt_of(40), prompt_of(80, seed=1)], GREEDY)
        reasons = [each.outputs[0].finish_reason for each in caught.value.results]
        assert reasons == ["error", "length"]
        assert not graphs


def test_an_encoder_ends_a_text_of_the_step_and_goes_on(tmp_path, monkeypatch):
    write_transformer(tmp_path, "bert", vocab_size=300)
    monkeypatch.setattr("braze.llm.pooling.engine.STEP_TEXTS", 2)
    texts = [prompt_of(length) for length in (5, 9, 20)]
    pooling = {"runner": "pooling", "pooler_config": {"pooling_type": "CLS"}}
    with braze.LLM(tmp_path, **pooling, **OPTIONS) as llm:
        expected = llm.embed(texts)
        graphs = weakref.WeakSet(llm.engine._runner._graphs.values())
        assert graphs
        monkeypatch.setattr(EncoderRunner, "run", lambda *_: monkeypatch.undo() or exhaust())
        with pytest.raises(OutOfMemoryError, match=r"input 1: .*max_model_len"):
            llm.embed(texts)
        assert not graphs
        assert llm.embed(texts) == expected
