"""Kernels for mixtures of experts."""

from braze.backends.base.calls import Launchers

LAUNCHERS: Launchers = {}
