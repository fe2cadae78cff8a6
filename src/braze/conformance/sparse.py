"""The cases for sparse voxels."""

from braze.conformance.runner import Case

CASES: tuple[Case, ...] = ()
