"""What `scripts/emulate.py` runs on each processor. `make check-arm` leaves out the slow ones."""

import faulthandler
import os
import re
import resource
import signal

import pytest
import torch

from braze import LLM, SamplingParams, ops
from braze.backends.cpu import compiler
from braze.backends.cpu.kernels.matmul import linear
from braze.backends.cpu.target import TARGETS, Target, current_target
from braze.cli import check
from braze.conformance import CASES, Case, trials
from tests.emulated import oracle, plugin

FIRST_CASES = {case.operator: case for case in reversed(CASES)}
# Many rows of each kind of weight, for `sdot`, `smmla`, `bfdot` and the threads of PyTorch's BLAS.
PRODUCTS = [
    Case(trials.linear, {"rows": 31, "depth": 131, "columns": 75} | weights)
    for weights in (
        {"weights": "transposed"},
        {"weights": "int4"},
        {"weights": "int8"},
        {"weights": "none", "dtype": torch.bfloat16, "weight_dtype": torch.bfloat16},
    )
]


@pytest.fixture
def braze_check(monkeypatch, capsys):
    def run(operators):
        assert check.report("cpu", None, operators)
        printed = capsys.readouterr().out
        assert f"target {current_target().name})" in printed
        assert all(re.search(rf"^{name} +cpu", printed, re.MULTILINE) for name in operators)

    monkeypatch.setattr(check, "time_case", lambda *_: (1, 1))  # It is most of the work.
    return run


def test_a_case_of_each_operator(monkeypatch, braze_check):
    monkeypatch.setattr(check, "CASES", [*FIRST_CASES.values(), *PRODUCTS])
    braze_check(list(FIRST_CASES))


@pytest.mark.slow
@pytest.mark.parametrize("operator", sorted(FIRST_CASES))
def test_braze_check(braze_check, operator):
    braze_check([operator])


def int8_product():
    torch.manual_seed(0)
    return ops.linear(torch.randn(47, 131), ops.pack_weight(torch.randn(71, 131), "int8"))


def test_the_next_targets_instructions_fault(monkeypatch):
    """Or a stray one in this target's kernels would go unseen."""
    here = current_target()
    own = [each for each in TARGETS.values() if each.machine == here.machine]
    if own.index(here) == 0:
        pytest.skip("no target has more instructions")
    int8_product()
    monkeypatch.setattr("braze.backends.cpu.target._named", lambda _: own[own.index(here) - 1])
    monkeypatch.setattr(Target, "runs_here", lambda _: True)
    if not (child := os.fork()):
        try:
            faulthandler.disable()
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            int8_product()
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGILL


@pytest.mark.slow
def test_the_emulated_llvm_writes_the_same_code(monkeypatch, natively):
    programs, load = [], compiler.load

    def spy(program, *others):
        programs.append(program)
        return load(program, *others)

    monkeypatch.setattr(compiler, "load", spy)
    monkeypatch.setattr(linear.linear, "_loaded", {})
    int8_product()
    program = next(each for each in programs if each.name == "linear")
    assert plugin.compiled(program) == natively(plugin.compiled, program)


@pytest.fixture(scope="module")
def llm(natively):
    with LLM(natively(oracle.folder), **oracle.OPTIONS) as loaded:
        yield loaded


def test_a_real_model_answers(llm):
    question = {"role": "user", "content": "What is the capital of France?"}
    answer = llm.chat([question], SamplingParams(temperature=0, max_tokens=8))[0].outputs[0].text
    print(answer)
    assert answer.startswith("The capital of France is Paris")


@pytest.mark.slow
def test_a_real_model_is_as_near_float32_as_on_the_host(llm, natively):
    tokens = natively(oracle.english, 256)
    here, on_the_host = natively(oracle.divergences, tokens, llm.logits(tokens))
    print(f"KL {here:.5f}, and {on_the_host:.5f} on the host")
    assert here <= 1.25 * on_the_host
