"""The cases that hold every backend to the reference operators."""

from braze.conformance import cases, collective, fused, lora, moe, quantized, recurrent, sparse
from braze.conformance.runner import Case, Outcome, run_case

__all__ = ["CASES", "Case", "Outcome", "run_case"]

CASES = (
    *cases.CASES,
    *fused.CASES,
    *lora.CASES,
    *moe.CASES,
    *quantized.CASES,
    *recurrent.CASES,
    *sparse.CASES,
    *collective.CASES,
)
