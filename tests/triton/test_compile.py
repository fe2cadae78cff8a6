"""Every kernel compiles for GPUs that are not here."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

TARGETS = ["sm_80", *(pytest.param(each, marks=pytest.mark.slow) for each in ("sm_90", "gfx942"))]
MATRIX_KERNELS = {"linear", "expert_product", "sparse_conv", "attend"}


@pytest.fixture(scope="module", params=TARGETS)
def compiled(request, tmp_path_factory):
    """In a process of its own, since one that interprets cannot compile."""
    pytest.importorskip("triton")
    folder = tmp_path_factory.mktemp("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(folder)}
    command = [sys.executable, Path(__file__).with_name("compile_for.py"), request.param]
    output = subprocess.check_output(command, env=environment, text=True)
    return list(map(json.loads, output.splitlines()))


def test_every_kernel_compiles_within_shared_memory(compiled):
    from braze.backends.triton import backend  # noqa: F401 - It imports every kernel.
    from braze.backends.triton.launch import Kernel

    defined = {
        value.name
        for name, module in list(sys.modules.items())
        if name.startswith("braze.backends.triton.kernels.")
        for value in vars(module).values()
        if isinstance(value, Kernel)
    }
    names = {record["kernel"] for record in compiled}
    generated = {name for name in names if name.startswith("fused_")}
    assert generated
    assert names - generated == defined
    for record in compiled:
        assert record["binary_bytes"] > 0, record
        assert record["shared_memory"] <= record["shared_memory_limit"], record


def test_matrix_kernels_use_the_matrix_units(compiled):
    records = [
        record for record in compiled if record["kernel"] in MATRIX_KERNELS and record["rows"] > 1
    ]
    assert {record["kernel"] for record in records} == MATRIX_KERNELS
    assert [record for record in records if not record["matrix_instructions"]] == []
