"""The Triton kernels against the reference."""

import pytest

from braze.conformance import CASES, collective, run_case

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::braze.errors.BrazeWarning")]


# Ranks on GPUs reduce through torch.distributed, and not through the host's shared memory.
@pytest.mark.parametrize("case", [case for case in CASES if case not in collective.CASES], ids=str)
def test_case(case, device):
    outcome = run_case(case, "triton", device)
    assert outcome.passed, outcome
