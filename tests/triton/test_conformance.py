"""The Triton kernels against the reference."""

import pytest

from braze.conformance import CASES, CPU_CASES, run_case

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::braze.errors.BrazeWarning")]


@pytest.mark.parametrize("case", [case for case in CASES if case not in CPU_CASES], ids=str)
def test_case(case, device):
    outcome = run_case(case, "triton", device)
    assert outcome.passed, outcome
