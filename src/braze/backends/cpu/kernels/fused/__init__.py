"""Kernels for fused programs."""

from braze.backends.base.calls import Launchers
from braze.backends.base.fused import Fused
from braze.backends.cpu.kernels.fused import programs

LAUNCHERS: Launchers = {Fused: programs.launch}
