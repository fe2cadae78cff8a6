"""Every kernel compiles for GPUs that are not here."""

import json
import os
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest

GPUS = pytest.importorskip("tests.triton.absent_gpu").GPUS
SWEEPS = ["sm_86", *(pytest.param(f"{each} --wide", marks=pytest.mark.slow) for each in GPUS)]
MATRIX_KERNELS = {"linear", "expert_product", "sparse_conv", "attend"}


@pytest.fixture(scope="module", params=SWEEPS)
def sweep(request):
    return request.param.split()


@pytest.fixture(scope="module")
def compiled(sweep, tmp_path_factory):
    """In a process of its own, since one that interprets cannot compile."""
    folder = tmp_path_factory.mktemp("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(folder)}
    command = [sys.executable, "-m", "tests.triton.compile_for", *sweep]
    root = Path(__file__).parents[2]
    output = subprocess.check_output(command, cwd=root, env=environment, text=True)
    return list(map(json.loads, output.splitlines()))


def test_every_kernel_compiles_within_shared_memory(compiled, sweep):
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
    assert [each for each in compiled if each["shared_memory"] > GPUS[sweep[0]].shared_memory] == []


def test_the_engine_brought_prefill_and_decode_over_floats_and_codes(compiled, sweep):
    paged = [each for each in compiled if "cache" in each]
    kinds = {(each["cache"], each["ROWS"] > 16) for each in paged}
    assert kinds >= set(product(("torch.float16", "torch.int8"), (False, True)))
    if "--wide" in sweep:
        sizes = {(each["cache"], each["DIMS"]) for each in paged}
        assert sizes >= set(product(("torch.float16", "torch.int8"), (64, 128, 256)))


def test_matrix_kernels_use_the_matrix_units_from_sm_80_on(compiled, sweep):
    records = [each for each in compiled if each["kernel"] in MATRIX_KERNELS and each["ROWS"] > 1]
    assert {record["kernel"] for record in records} == MATRIX_KERNELS
    has_units = sweep[0] != "sm_75"
    assert [each for each in records if bool(each["matrix_instructions"]) != has_units] == []


def test_no_chain_of_dots_is_pipelined_on_tcgen05(compiled, sweep):
    """Triton's issue 10821. Without matrix units, no operand is split, so there is no chain."""
    chains = [each for each in compiled if each["chains_dots"]]
    assert bool(chains) == (sweep[0] != "sm_75")
    affected = [each for each in chains if "tcgen05.mma" in each["matrix_instructions"]]
    assert bool(affected) == (sweep[0] == "sm_100")
    assert [each for each in affected if each["num_stages"] > 1] == []
