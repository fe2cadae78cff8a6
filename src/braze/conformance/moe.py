"""The cases for mixtures of experts."""

from braze.conformance.runner import Case

CASES: tuple[Case, ...] = ()
