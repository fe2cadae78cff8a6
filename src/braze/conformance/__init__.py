"""The cases that hold every backend to the reference operators."""

from braze.conformance import (
    cases,
    collective,
    conv,
    fused,
    lora,
    moe,
    quantized,
    recurrent,
    sparse,
)
from braze.conformance.runner import Case, Outcome, run_case

__all__ = ["CASES", "CPU_CASES", "Case", "Outcome", "run_case"]

CPU_CASES = (*conv.CASES, *collective.CASES)
"""On other devices, convolutions stay with PyTorch, and ranks share no memory."""

CASES = (
    *cases.CASES,
    *fused.CASES,
    *lora.CASES,
    *moe.CASES,
    *quantized.CASES,
    *recurrent.CASES,
    *sparse.CASES,
    *CPU_CASES,
)
