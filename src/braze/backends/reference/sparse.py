"""Operators for sparse voxels."""

from braze.backends.base.calls import References

OPERATORS: References = {}
