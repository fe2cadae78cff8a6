"""The Triton backend as it would launch on a GPU that is not here. No kernel runs."""

from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import pytest
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import create_function_from_signature

from braze import settings
from braze.backends.triton import backend, target
from braze.backends.triton.launch import Kernel
from braze.ops.selection import choose
from braze.runtime.probe import DeviceProperties


class Gpu(NamedTuple):
    target: GPUTarget
    compute_units: int
    shared_memory: int  # the most that a block can have


def nvidia(capability, compute_units, kilobytes):
    return Gpu(GPUTarget("cuda", capability, 32), compute_units, kilobytes << 10)


GPUS = {
    "sm_75": nvidia(75, 40, 64),  # T4
    "sm_80": nvidia(80, 108, 163),  # A100
    "sm_86": nvidia(86, 82, 99),  # RTX 3090
    "sm_89": nvidia(89, 128, 99),  # RTX 4090
    "sm_90": nvidia(90, 132, 227),  # H100
    "sm_100": nvidia(100, 148, 227),  # B200
    "sm_120": nvidia(120, 170, 99),  # RTX 5090
    "gfx942": Gpu(GPUTarget("hip", "gfx942", 64), 304, 64 << 10),  # MI300X
}


class Launch(NamedTuple):
    kernel: Kernel
    arguments: tuple[Any, ...]
    constants: dict[str, Any]
    specialization: dict[str, str]  # Triton compiles a kernel once for each of these.


@cache
def _binder(kernel, gpu):
    """Triton's own function from a launch's arguments to the key of its compiled kernel."""
    function = kernel.jitted
    if not isinstance(function, triton.JITFunction):
        function = triton.JITFunction(function.fn, **function.kwargs)
    return create_function_from_signature(function.signature, function.params, make_backend(gpu))


@contextmanager
def launching_for(name, on_launch):
    """Within the block, operators on CPU tensors call `on_launch`, and their results are zeros."""
    gpu, run = GPUS[name], backend.TritonBackend.run
    reported = DeviceProperties(
        capability=divmod(gpu.target.arch, 10) if gpu.target.backend == "cuda" else (9, 4),
        compute_units=gpu.compute_units,
        warp_size=gpu.target.warp_size,
        shared_memory_per_block=gpu.shared_memory,
    )

    def launch(kernel, grid, *arguments, **constants):
        if all(grid):
            constants = {"enable_fp_fusion": True} | constants
            names, keys, options = _binder(kernel, gpu.target)(*arguments, **constants)
            facts = dict(zip(names, keys, strict=True)) | options
            texts = {name: repr(fact) for name, fact in facts.items()} | {"kernel": kernel.name}
            on_launch(Launch(kernel, arguments, constants, texts))

    def run_for_zeros(self, call, outs):
        run(self, call, outs)
        for out in outs:
            out.zero_()

    with pytest.MonkeyPatch.context() as patch, settings.override(backend="triton", device="cpu"):
        patch.setattr(Kernel, "__call__", launch)
        patch.setattr(backend.TritonBackend, "serves", lambda self, device: True)
        patch.setattr(backend.TritonBackend, "run", run_for_zeros)
        patch.setattr(target, "properties", lambda device: reported)
        patch.setattr(target, "_compiler", lambda: gpu.target.backend)
        for module in (backend, target):
            patch.setattr(module, "INTERPRETED", False)
        try:
            yield
        finally:
            choose.cache_clear()
