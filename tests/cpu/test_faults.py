"""Threads, forks, a missing OpenMP, and a kernel cache that cannot be trusted."""

import ctypes
import ctypes.util
import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from braze import ops
from braze.backends.cpu import openmp
from braze.backends.cpu.launch import kernel
from braze.errors import BrazeWarning


def python(code, **environment):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    done = subprocess.run(
        command,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@kernel
def count_threads(k, total):
    total.fetch_add(0)


def team_size():
    total = torch.zeros(1, dtype=torch.int64)
    count_threads(total)
    return total.item()


def test_several_threads_call_at_once():
    weight = ops.pack_weight(torch.randn(300, 131), "int8")
    inputs = [torch.randn(rows, 131) for rows in (1, 2, 9, 40, 100, 530)] * 4
    expected = [ops.linear(x, weight) for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: ops.linear(x, weight), inputs))
    assert all(map(torch.equal, results, expected))


def test_a_team_smaller_than_asked_for_does_all_the_work():
    code = """
        from braze.conformance import Case, run_case, trials
        print(run_case(Case(trials.linear, dict(rows=1, depth=131, columns=300)), "cpu").passed)
    """
    assert python(code, OMP_THREAD_LIMIT="1") == ["True"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_runs_and_compiles():
    code = """
        import os, signal, torch
        from braze import ops

        x = torch.randn(300, 131)
        before = ops.rms_norm(x)
        if not os.fork():
            signal.alarm(60)
            same = torch.equal(ops.rms_norm(x), before)
            fresh = torch.allclose(ops.rms_norm(torch.ones(2, 977)), torch.ones(2, 977))
            os._exit(0 if same and fresh else 1)
        print(os.wait()[1], torch.equal(ops.rms_norm(x), before))
    """
    assert python(code) == ["0", "True"]


def test_with_no_openmp_kernels_run_on_one_thread_and_say_so(monkeypatch):
    monkeypatch.setattr(openmp, "_library", object)
    with pytest.warns(BrazeWarning, match="one thread"):
        pool = openmp.pool.__wrapped__()
    monkeypatch.setattr(openmp, "pool", lambda: pool)
    assert team_size() == 1


@pytest.mark.skipif(sys.platform != "linux", reason="PyTorch has loaded its own libomp")
@pytest.mark.skipif(not ctypes.util.find_library("omp"), reason="needs LLVM's libomp")
@pytest.mark.parametrize(("resets", "child_threads"), [("TRUE", "3"), ("FALSE", "1")])
def test_llvms_runtime_runs_a_team_through_both_entry_points_and_after_a_fork(
    resets, child_threads
):
    """PyTorch has this runtime on macOS, and on Windows one that lacks GNU's entry point.

    Importing scikit-learn sets the variable to FALSE.
    """
    code = """
        import ctypes, ctypes.util, os, signal, torch
        from braze import ops
        from braze.backends.cpu import openmp, team
        from tests.cpu.test_faults import team_size

        class WithoutGomp(ctypes.CDLL):
            def __getitem__(self, name):
                if name.startswith("GOMP"):
                    raise AttributeError(name)
                return super().__getitem__(name)

        x = torch.randn(300, 131)
        expected = ops.rms_norm(x)
        team.team_size = lambda _: 3
        threads = lambda: team_size() if torch.equal(ops.rms_norm(x), expected) else 0
        for kind in (ctypes.CDLL, WithoutGomp):
            openmp._library = lambda: kind(ctypes.util.find_library("omp"))
            openmp.pool.cache_clear()
            before = threads()
            if not os.fork():
                signal.alarm(30)
                os._exit(threads())
            child = os.waitstatus_to_exitcode(os.wait()[1])
            print(openmp.pool().body_parameters, before, child, threads(), flush=True)
    """
    printed = python(code, KMP_INIT_AT_FORK=resets)
    assert printed == ["1", "3", child_threads, "3", "3", "3", child_threads, "3"]


def test_only_an_intact_entry_for_this_target_and_source_is_loaded(tmp_path):
    def run(amount=1, **environment):
        (tmp_path / "mine.py").write_text(
            "from braze.backends.cpu.launch import kernel\n"
            f"@kernel\ndef add(k, x):\n    with k.parallel(1) as i:\n        x[i] += {amount}\n"
        )
        code = f"""
            import runpy, torch, braze
            x = torch.zeros(1)
            runpy.run_path({str(tmp_path / "mine.py")!r})["add"](x)
            print(int(x), braze.runtime.compile_count())
        """
        return python(code, BRAZE_CACHE_DIR=str(tmp_path / "cache"), **environment)

    assert run() == ["1", "2"]  # The kernel, and the team's loop.
    assert run() == ["1", "0"]
    if "generic" not in ops.dispatch.describe_backends()["cpu"]:
        assert run(BRAZE_CPU_TARGET="generic") == ["1", "1"]
    for number, entry in enumerate((tmp_path / "cache").iterdir()):
        content = entry.read_bytes()
        entry.write_bytes(content[:-9] if number % 2 else content[:-9] + b"\xff" * 9)
    assert run() == ["1", "2"]
    assert run(amount=2) == ["2", "1"]
