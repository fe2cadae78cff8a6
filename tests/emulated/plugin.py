"""Makes any test bearable under qemu. `scripts/emulate.py` loads it into pytest."""

import os

import pytest
import torch

from braze.backends.cpu import compiler, tuning
from braze.backends.cpu.target import current_target
from braze.cli.check import blas_faults_on_threads
from tests.emulated.native import NativePython

compiled_in_process = compiler.compiled


def pytest_addoption(parser):
    for option in ("--expected-target", "--native-python", "--kernel-cache"):
        parser.addoption(option)


def pytest_sessionstart(session):
    os.environ["BRAZE_CACHE_DIR"] = session.config.getoption("kernel_cache")


@pytest.fixture(scope="session")
def natively(pytestconfig):
    python = NativePython(pytestconfig.getoption("native_python"))
    yield python.call
    python.close()


def compiled(program):
    return compiled_in_process(program)


def first(candidates):
    """Times under qemu mean nothing, and must not leave a matrix unit unused."""
    for candidate in candidates:
        candidate()
    return 0


@pytest.fixture(scope="session", autouse=True)
def _emulation(pytestconfig, natively):
    """Kernels are compiled natively, and linked and run here. A test holds the code to be equal."""
    assert current_target().name == pytestconfig.getoption("expected_target")

    def cross_compiled(program):
        # The team's runner is small, and is written for the process that writes it.
        return compiled(program) if program.name == "team" else natively(compiled, program)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "compiled", cross_compiled)
        patch.setattr(tuning, "fastest", first)
        yield


@pytest.fixture(autouse=True)
def _threads(request):
    """Other tests take PyTorch for their oracle, and it may survive only on one thread."""
    threads = torch.get_num_threads()
    if request.path.name != "on_qemu.py" and blas_faults_on_threads():
        torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
