"""Operators for mixtures of experts."""

from braze.backends.base.calls import References

OPERATORS: References = {}
