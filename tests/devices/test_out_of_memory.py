"""A device that runs out of memory, as PyTorch, a driver and BLAS each report it."""

import weakref

import pytest
import torch

import braze
from braze.errors import OutOfMemoryError, RankError, StepMemoryError
from braze.llm.engine import loader
from braze.llm.engine.runner import Runner
from tests.llm.checkpoints import prompt_of, write_checkpoint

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
