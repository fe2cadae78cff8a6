"""Kernels for fused programs, and the quick way to repeat their launches."""

from braze.backends.base.calls import Launchers
from braze.backends.base.fused import Fused
from braze.backends.cpu.kernels.fused import programs, relocation
from braze.backends.cpu.team import Segment
from braze.runtime.relocation import detached

LAUNCHERS: Launchers = {Fused: programs.launch}

detached.register(Segment, relocation.detach)
