"""The cases for fused programs."""

from braze.conformance.runner import Case

CASES: tuple[Case, ...] = ()
