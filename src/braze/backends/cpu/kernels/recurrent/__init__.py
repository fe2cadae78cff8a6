"""Kernels that carry a state along each sequence.

They take one token at a time, and a state in a page is exactly the one that they work on. So a
row's result does not depend on where its sequence was cut.
"""

from braze.backends.base.calls import Launchers
from braze.backends.base.recurrent_calls import CausalConv, Scan
from braze.backends.cpu.kernels.recurrent import conv, scan

LAUNCHERS: Launchers = {CausalConv: conv.launch, Scan: scan.launch}
