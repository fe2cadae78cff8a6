"""The cases that hold every backend to the reference operators."""

from braze.conformance.cases import CASES
from braze.conformance.runner import Case, Outcome, run_case

__all__ = ["CASES", "Case", "Outcome", "run_case"]
