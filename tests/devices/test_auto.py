"""What "auto" chooses, and the check of GPU kernels behind it. The GPUs are simulated."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from braze import settings
from braze.backends.base import calls
from braze.cli import check
from braze.conformance import smoke
from braze.errors import BrazeWarning
from braze.ops import gpu_check, plugins, selection
from braze.ops.selection import choose, select_device
from braze.runtime import devices, probe
from braze.runtime.cache import KernelCache
from braze.settings import scope

CPU, FIRST, FREEST = map(torch.device, ("cpu", "cuda:0", "cuda:1"))
PASSES = """print('a driver says hello\\n{"failure": ""}')"""
FAILS = """print('{"failure": "linear differs from the reference"}')"""
CRASHES = "import os, resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); os.abort()"
IS_FULL = "raise MemoryError('the device is full')"
HANGS = "import time; time.sleep(60)"

pytestmark = pytest.mark.filterwarnings("error::braze.errors.BrazeWarning")
interpreted = pytest.mark.skipif(torch.accelerator.is_available(), reason="needs the interpreter")


def new_process():
    for cached in (choose, selection._named, gpu_check.failure_on, probe.probe_accelerator):
        cached.cache_clear()


@pytest.fixture
def gpus(monkeypatch, tmp_path):
    """Two GPUs of one model. `check_with(code)` stands in for the check, and `runs()` counts it."""
    backend = pytest.importorskip("braze.backends.triton.backend")
    report, current = SimpleNamespace(name="GPU", major=9, minor=0), [0]

    @contextlib.contextmanager
    def device(index):
        current.append(index)
        yield
        current.pop()

    stand_ins = {
        "device_count": lambda: 2,
        "device": device,
        "mem_get_info": lambda: ([100, 900][current[-1]], 1000),
        "memory_reserved": lambda: 0,
        "memory_allocated": lambda: 0,
        "get_device_properties": lambda index: report,
    }
    for name, function in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, function)
    monkeypatch.setattr(devices, "accelerator_types", lambda: ["cuda"])
    monkeypatch.setattr(scope, "_fixed", {})
    monkeypatch.setattr(backend, "INTERPRETED", False)
    monkeypatch.setattr(backend, "_driver", lambda: ("cuda", ""))
    monkeypatch.setattr("braze.system.host._KERNEL_MODULES", tmp_path)
    monkeypatch.setattr(gpu_check, "kernel_cache", lambda: KernelCache(tmp_path / "cache", 1 << 20))
    log = tmp_path / "runs"
    log.touch()

    def check_with(code):
        monkeypatch.setattr(
            gpu_check, "_PROGRAM", ("-c", f"open({str(log)!r}, 'a').write('x')\n{code}")
        )

    check_with(PASSES)
    new_process()
    yield SimpleNamespace(report=report, check_with=check_with, runs=lambda: log.stat().st_size)
    new_process()


def test_kernels_that_pass_are_checked_once_for_each_device_driver_and_version(
    gpus, monkeypatch, tmp_path
):
    def change_driver():
        (tmp_path / "nvidia").mkdir()
        (tmp_path / "nvidia/version").write_text("590.44\n")

    changes = [
        lambda: None,
        lambda: setattr(gpus.report, "name", "another"),
        change_driver,
        lambda: monkeypatch.setattr(torch, "__version__", "9.0"),
        lambda: monkeypatch.setattr("triton.__version__", "9.0"),
        lambda: monkeypatch.setattr(gpu_check, "source_digest", lambda *_: "edited"),
    ]
    for runs, change in enumerate(changes, 1):
        change()
        for _ in range(2):
            new_process()
            assert select_device() == FREEST
            assert choose("auto", FIRST).backend.name == "triton"
            assert gpus.runs() == runs


@pytest.mark.parametrize(
    ("code", "reason", "is_kept"),
    [
        (FAILS, "linear differs", True),
        (CRASHES, "crashed with SIGABRT", True),
        (IS_FULL, "the device is full", False),
        (HANGS, "took over", False),
    ],
)
def test_kernels_that_do_not_pass_give_way_with_one_warning(
    gpus, monkeypatch, code, reason, is_kept
):
    gpus.check_with(code)
    if code == HANGS:
        monkeypatch.setattr(gpu_check, "_TIMEOUT_SECONDS", 0.1)
    with pytest.warns(BrazeWarning, match=f"passes over cuda.*{reason}") as caught:
        assert [select_device(), select_device("auto")] == [CPU, CPU]
    assert len(caught) == 1
    assert select_device("cuda:0") == FIRST
    with pytest.warns(BrazeWarning, match=f"uses plain PyTorch.*{reason}"):
        assert choose("auto", FIRST).backend.name == "reference"

    monkeypatch.setattr(gpu_check, "_TIMEOUT_SECONDS", 60)
    gpus.check_with(PASSES)
    new_process()
    assert select_device() == (CPU if is_kept else FREEST)


def test_the_check_runs_under_default_settings(gpus, monkeypatch):
    monkeypatch.setenv("BRAZE_VARLEN_ATTENTION", "sdpa")
    gpus.check_with(f"import os; assert 'BRAZE_VARLEN_ATTENTION' not in os.environ; {PASSES}")
    assert select_device() == FREEST


@pytest.mark.parametrize(
    ("backend", "device"), [("triton", FREEST), ("reference", FREEST), ("cpu", CPU)]
)
def test_a_named_backend_is_taken_unchecked(gpus, backend, device):
    with settings.override(backend=backend):
        assert select_device() == device
        assert choose(backend, device).backend.name == backend
    assert gpus.runs() == 0


def test_braze_check_tries_kernels_that_auto_would_leave_out(gpus, monkeypatch, capsys):
    gpus.check_with(FAILS)
    monkeypatch.setattr(check, "_by_operator", lambda *_: {})
    check.report(None, None, [])
    assert "Backend triton on cuda:1" in capsys.readouterr().out


def test_the_cpu_comes_before_cuda_without_triton(gpus, monkeypatch):
    monkeypatch.setattr(selection, "find_spec", lambda name: None)
    with pytest.warns(BrazeWarning, match=r"passes over cuda.*\[gpu\]"):
        assert select_device() == CPU


@pytest.mark.parametrize(("kind", "expected"), [(calls.Norm, "cpu"), (calls.Linear, "mps:0")])
def test_the_cpu_comes_before_mps_unless_a_plugin_multiplies(gpus, monkeypatch, kind, expected):
    monkeypatch.setattr(devices, "accelerator_types", lambda: ["mps"])
    monkeypatch.setattr(torch.mps, "device_count", lambda: 1)
    assert select_device() == CPU
    overlay = plugins.Overlay("metal", plugins.Plugin("", "mps", {kind: print}))
    monkeypatch.setattr(plugins, "installed", lambda: {"metal": overlay})
    assert select_device() == torch.device(expected)


@interpreted
def test_the_real_check_passes_in_the_interpreter():
    pytest.importorskip("triton")
    assert gpu_check._run_check(CPU) == ""


@interpreted
@pytest.mark.parametrize("fault", ["wrong", "no compile"])
def test_the_real_check_finds_a_bad_kernel(monkeypatch, fault):
    backend = pytest.importorskip("braze.backends.triton.backend")
    launch = backend._LAUNCHERS[calls.Linear]

    def faulty(call, outs, target):
        if fault == "no compile":
            raise RuntimeError("at 3:7\nout of resource: shared memory")
        launch(call, outs, target)
        outs[0][:, -1] = 9

    monkeypatch.setitem(backend._LAUNCHERS, calls.Linear, faulty)
    expected = {"wrong": "linear differs", "no compile": "linear raised RuntimeError: out of"}
    assert smoke.first_failure(CPU).startswith(expected[fault])


@interpreted
@pytest.mark.parametrize(
    "words", ["Triton Error [CUDA]: out of memory", "HIPBLAS_STATUS_ALLOC_FAILED"]
)
def test_a_device_that_fills_up_during_the_check_gets_no_verdict(monkeypatch, words):
    backend = pytest.importorskip("braze.backends.triton.backend")

    def no_room(*_):
        raise RuntimeError(words)

    monkeypatch.setitem(backend._LAUNCHERS, calls.Linear, no_room)
    with pytest.raises(RuntimeError) as caught:
        smoke.first_failure(CPU)
    assert str(caught.value) == words
