"""A kernel's code reaches its constants by 32-bit offsets, so the two must be mapped together."""

import subprocess
import sys

import pytest

# Leaves a hole of a few pages above 5 GiB, as a KV cache does, and all other room below it.
LINK_AROUND_A_LARGE_MAPPING = """
import ctypes, mmap, torch
from braze.backends.cpu.language import Lanes
from braze.backends.cpu.launch import kernel

def scale(k, x, *, factor):
    with k.when(k.thread == 0):
        x[Lanes(0, k.lanes)] *= factor

libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_size_t

def reserve(nbytes):
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    return libc.mmap(None, ctypes.c_size_t(nbytes), 0, flags, -1, ctypes.c_long(0))

x, scale = torch.ones(16), kernel(scale)
scale(x, factor=1.5)
for pages in (1, 2):
    start, hole = reserve(5 << 30), pages * mmap.PAGESIZE
    for size in (1 << 24, 1 << 18, mmap.PAGESIZE):
        while reserve(size) > start:
            pass
    libc.munmap(ctypes.c_size_t(start + (5 << 30) - hole), ctypes.c_size_t(hole))
    scale(x, factor=pages + 1.5)
print(x[0].item())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's order of mappings")
def test_a_large_mapping_cannot_come_between_code_and_constants():
    command = [sys.executable, "-c", LINK_AROUND_A_LARGE_MAPPING]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert result.returncode == 0, result.stderr
    assert float(result.stdout) == 1.5 * 2.5 * 3.5
