"""Kernels for sparse voxels."""

from braze.backends.base.calls import Launchers

LAUNCHERS: Launchers = {}
