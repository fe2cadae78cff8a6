"""The Triton kernels against the reference."""

import pytest

from braze.conformance import CASES, run_case

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::braze.errors.BrazeWarning")]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_case(case, device):
    outcome = run_case(case, "triton", device)
    assert outcome.passed, outcome
