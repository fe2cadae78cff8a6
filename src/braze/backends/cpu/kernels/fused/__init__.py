"""Kernels for fused programs."""

from braze.backends.base.calls import Launchers

LAUNCHERS: Launchers = {}
