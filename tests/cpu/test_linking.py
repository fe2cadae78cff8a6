"""Linking kernels: here, and as macOS would."""

import functools
import itertools
import subprocess
import sys
from dataclasses import replace

import llvmlite.binding as llvm
import pytest
import torch

from braze import settings
from braze.backends.cpu import compiler
from braze.backends.cpu import target as targets
from braze.backends.cpu.launch import KernelFunction
from braze.conformance import CASES, Case, trials
from braze.conformance.data import Data

MACH_O = b"\xcf\xfa\xed\xfe"
LIBSYSTEM = ("bzero", "memcpy", "memmove", "memset")  # All that a kernel may call there.
PRODUCT = Case(trials.linear, {"rows": 1, "depth": 131, "columns": 75, "gated": True})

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
    """Code reaches its constants by 32-bit offsets, so the two must be mapped together."""
    command = [sys.executable, "-c", LINK_AROUND_A_LARGE_MAPPING]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert result.returncode == 0, result.stderr
    assert float(result.stdout) == 1.5 * 2.5 * 3.5


@pytest.mark.skipif(sys.platform != "linux", reason="links foreign objects with Linux's LLVM")
@pytest.mark.parametrize(
    "cases", [[PRODUCT], pytest.param(CASES, marks=pytest.mark.slow)], ids=["one", "all"]
)
def test_objects_for_macos_link(monkeypatch, cases):
    """The code is relocated, but never run."""
    target, linked, entry = targets.TARGETS["neon"], set(), f"_{compiler._ENTRY}"
    host = replace(compiler.processor(), architecture=target.machine)
    monkeypatch.setattr(targets, "_named", lambda _: target)
    monkeypatch.setattr(llvm, "get_process_triple", lambda: "arm64-apple-darwin23.0.0")
    monkeypatch.setattr(compiler, "processor", lambda: host)
    monkeypatch.setattr(compiler, "_machine", functools.cache(compiler._machine.__wrapped__))
    machine = compiler._machine(target)
    linker = llvm.create_lljit_compiler(use_jit_link=True)  # It goes by each object's format.
    numbers = itertools.count()

    def link(program):
        code = machine.emit_object(compiler._optimized(program)[0])
        assert code.startswith(MACH_O)
        library = llvm.JITLibraryBuilder().add_object_img(code).export_symbol(entry)
        for function in LIBSYSTEM:
            library.import_symbol(f"_{function}", 1 << 40)
        assert library.link(linker, f"kernel{next(numbers)}")[entry]
        return ""

    def link_only(kernel, *values, **constants):
        if (key := (kernel.name, type(constants.get("scheme")))) not in linked:
            linked.add(key)
            kernel.assembly(*values, **constants)

    monkeypatch.setattr(compiler, "assembly", link)
    monkeypatch.setattr(KernelFunction, "__call__", link_only)
    with settings.override(gemv_threshold=1), torch.no_grad():
        for case in cases:
            case.make(Data(0, torch.device("cpu"), "dense"), **case.parameters).run()
    assert "linear" in {name for name, _ in linked}
