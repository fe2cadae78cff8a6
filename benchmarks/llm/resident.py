"""This process's peak resident memory, on Linux. `ru_maxrss` would include its parent's peak."""

import re
from pathlib import Path


def peak_bytes() -> int:
    return 1024 * int(re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[1])


def reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")
