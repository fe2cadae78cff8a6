"""Whole programs give eager PyTorch's answers: known traps, and random ones."""

import pytest
import torch

import braze
from braze import settings
from tests.fusion.cases import CASES
from tests.fusion.oracle import assert_same
from tests.fusion.programs import Program


@pytest.mark.filterwarnings("ignore:code that needs gradients")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_a_known_trap_equals_eager_on_every_run(case):
    expected = case()
    for _ in range(3):
        with braze.fuse() as report:
            actual = case()
        assert_same(actual, expected)
        assert report.fused_ops, report


def run_random_program(seed):
    eager, deferred = Program(seed), Program(seed)
    with torch.inference_mode(seed % 3 == 0):
        expected = eager.run(16)
        with braze.fuse() as report:
            actual = deferred.run(16)
    assert deferred.errors == eager.errors, seed
    assert_same(actual, expected)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    return report.fused_ops


@pytest.mark.parametrize(
    ("backend", "seeds"), [("reference", range(300)), ("cpu", range(500, 530))]
)
def test_random_programs_equal_eager(backend, seeds):
    with settings.override(backend=backend):
        fused_ops = sum(map(run_random_program, seeds))
    assert fused_ops > 3 * len(seeds)
