"""What Windows and macOS do otherwise, played here. test_processor.py has their processors."""

import io
import json
import re
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import braze
from braze.errors import BrazeWarning, StateError
from braze.llm.sampling import trial
from braze.runtime.cache import KernelCache
from braze.runtime.weight_cache import WeightCache
from braze.system import console, memory, processes

pytestmark = pytest.mark.filterwarnings("error::braze.errors.BrazeWarning")


@pytest.fixture
def in_use(monkeypatch):
    """The files in this set can be neither deleted nor replaced, as when Windows has them open."""
    paths, unlink, replace = set(), Path.unlink, Path.replace

    def check(path):
        if path in paths:
            error = PermissionError(13, "Access is denied")
            error.winerror = 5
            raise error

    monkeypatch.setattr(Path, "unlink", lambda path, **k: check(path) or unlink(path, **k))
    monkeypatch.setattr(Path, "replace", lambda path, to: check(to) or replace(path, to))
    return paths


def test_a_kernel_that_another_process_reads_is_no_fault(tmp_path, in_use):
    first, second = KernelCache(tmp_path, 2500), KernelCache(tmp_path, 2500)
    first.put("a", bytes(1000))
    in_use.add(first._path("a"))
    for key in "abc":
        second.put(key, bytes(1000))
    assert set(tmp_path.iterdir()) == {first._path("a"), first._path("c")}


def test_weights_in_use_are_passed_over(tmp_path, in_use):
    cache = WeightCache(tmp_path, 20_000)

    def put(key):
        return cache.put(key, "origin", key, None, [torch.ones(2048)])

    assert [put("a"), put("b")] == [True, True]
    in_use.add(cache._path("a"))
    assert put("c")
    assert [entry.name for entry in cache.entries()] == ["a", "c"]
    with pytest.warns(BrazeWarning, match="an older entry is in use"):
        assert not put("a")
    in_use.add(cache._path("c"))
    with pytest.warns(BrazeWarning, match="full of entries that are in use"):
        assert not put("d")
    in_use.remove(cache._path("c"))
    with pytest.raises(StateError, match="1 of its 2 entries"):
        cache.clear()
    assert list(tmp_path.iterdir()) == [cache._path("a")]


@pytest.mark.parametrize(("chosen", "written"), [("", "é日本".encode()), ("cp1252", b"\xe9??")])
def test_windows_pipes_carry_utf8_unless_the_user_chose(monkeypatch, chosen, written):
    def stream(content=b""):
        return io.TextIOWrapper(io.BytesIO(content), "cp1252", "replace", write_through=True)

    streams = {"stdin": stream(written), "stdout": stream(), "stderr": stream()}
    monkeypatch.setattr(console, "sys", SimpleNamespace(platform="win32", **streams))
    monkeypatch.setenv("PYTHONIOENCODING", chosen)
    console.use_utf8()
    for name in ("stdout", "stderr"):
        streams[name].write("é日本")
        assert streams[name].buffer.getvalue() == written
    assert streams["stdin"].read().startswith("é")


@pytest.mark.parametrize(
    ("code", "name"), [(-signal.SIGILL, "SIGILL"), (0xC0000005, "SIGSEGV"), (-15, None), (11, None)]
)
def test_a_crash_is_known_by_its_signal_or_its_exception(code, name):
    assert processes.crash_name(code) == name
    assert (processes.exit_reason(code) == f"exit code {code}") == (code == 11)


def test_a_grammars_trial_ends_itself_where_the_system_sets_no_limit():
    code = (
        f"import runpy; main = runpy.run_path({trial.__file__!r})['_main'];"
        "main.__globals__.update(limit_self=lambda *_: None, _MEMORY_BYTES=1 << 20); main()"
    )
    words = " | ".join(f'"word{number}"' for number in range(30_000))
    job = json.dumps([[f"start: {words}"], 256, []]).encode()
    done = subprocess.run([sys.executable, "-c", code], input=job, capture_output=True, check=False)
    assert (done.returncode, done.stdout, done.stderr) == (2, b"", b"")


@pytest.mark.parametrize(("peak", "expected"), [("VmHWM:\t  900 kB\n", 900), ("", 70)])
def test_resident_memory_under_gvisor_which_keeps_no_peak(monkeypatch, peak, expected):
    monkeypatch.setattr(memory, "sys", SimpleNamespace(platform="linux"))
    status = f"VmSize:\t5000 kB\n{peak}VmRSS:\t70 kB\nVmData:\t3000 kB"
    monkeypatch.setattr(memory, "read_text", lambda _: status)
    assert memory.peak_resident_bytes() == expected << 10


def test_only_the_system_package_names_the_kernels_files():
    """Ruff keeps the calls there, but cannot see paths."""
    root = Path(braze.__file__).parent
    naming = {
        path.relative_to(root).parts[0]
        for path in root.rglob("*.py")
        if re.search(rb'"/(proc|sys|dev)[/"]', path.read_bytes())
    }
    assert naming == {"system"}
