"""Operators for fused programs."""

from braze.backends.base.calls import References

OPERATORS: References = {}
