"""Probes of the host, and the limits that affinity and control groups put on it."""

import importlib
import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from braze import settings
from braze.errors import BrazeWarning, OutOfMemoryError
from braze.runtime import cgroups
from braze.runtime.memory import allocate

# By path, since braze.runtime may export a function of the same name.
host = importlib.import_module("braze.runtime.processor")

MIB = 2**20


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A folder that describes 8 cores of 2 threads each, with no limits until a test adds them."""
    siblings = "system/cpu/cpu{}/topology/thread_siblings_list"
    write(tmp_path, {siblings.format(cpu): f"{cpu % 8},{cpu % 8 + 8}" for cpu in range(16)})
    monkeypatch.setattr(host, "_SYSTEM", tmp_path / "system")
    monkeypatch.setattr(host, "_sysctl", lambda name: "")
    monkeypatch.setattr(cgroups, "_PROC", tmp_path / "proc")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)), raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 16)
    monkeypatch.setattr(host, "_cpu_limits", host._CpuLimits())
    host._physical_cores.cache_clear()
    yield tmp_path
    host._physical_cores.cache_clear()


def join_v2(machine, files):
    mount = f"30 1 0:26 / {machine}/v2 rw shared:4 - cgroup2 cgroup2 rw"
    write(machine, {"proc/cgroup": "0::/pod/job", "proc/mountinfo": mount})
    write(machine / "v2", files)


def join_v1(machine, files, root="/"):
    mounts = [
        f"31 1 0:27 {root} {machine}/v1/{name} rw - cgroup cgroup rw,{name}"
        for name in ["cpuset", "cpu,cpuacct", "memory"]
    ]
    groups = "4:memory:/pod/job\n2:cpu,cpuacct:/pod/job\n1:cpuset:/other\n0::/"
    write(machine, {"proc/cgroup": groups, "proc/mountinfo": "\n".join(mounts)})
    write(machine / "v1", files)


def test_the_real_processor_agrees_with_pytorch():
    found = host.processor()
    assert found.name
    assert 1 <= host.compute_units() <= found.physical_cores <= found.logical_cores
    assert 4096 <= found.l1_bytes <= found.l2_bytes
    assert 0 < host.free_memory() <= host.total_memory() <= psutil.virtual_memory().total
    if torch.backends.cpu.get_cpu_capability() in {"AVX2", "AVX512"}:
        assert found.architecture == "x86_64"
        assert {"avx2", "fma"} <= found.features


def test_caches_and_nodes_are_read_or_else_assumed(machine):
    for index, (kind, level, size) in enumerate(
        [("Data", 1, "48K"), ("Instruction", 1, "64K"), ("Unified", 2, "2048K")]
    ):
        cache = machine / f"system/cpu/cpu0/cache/index{index}"
        write(cache, {"type": kind, "level": level, "size": size})
    write(machine / "system/node", {"node0/cpulist": "", "node1/cpulist": "", "online": ""})
    found = host.processor.__wrapped__()
    assert (found.l1_bytes, found.l2_bytes, found.l3_bytes) == (48 * 1024, 2 * MIB, 4 * MIB)
    assert found.numa_nodes == 2


@pytest.mark.parametrize(("cpus", "units"), [(range(16), 8), ([0, 1, 2], 3), ([0, 8, 1, 9], 2)])
def test_the_default_is_the_physical_cores_within_the_affinity(machine, monkeypatch, cpus, units):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(cpus))
    assert host.compute_units() == units


def test_apples_efficiency_cores_are_left_out(machine, monkeypatch):
    monkeypatch.setattr(host, "_SYSTEM", machine / "absent")
    monkeypatch.setattr(host, "_sysctl", {"hw.perflevel0.physicalcpu": "6"}.get)
    assert host.compute_units() == 6


def test_the_setting_is_obeyed_up_to_the_limit_then_warns_once(machine):
    with warnings.catch_warnings(action="error"), settings.override(compute_units=12):
        assert host.compute_units() == 12
    with settings.override(compute_units=40), pytest.warns(BrazeWarning, match="40.*16") as seen:
        assert [host.compute_units(), host.compute_units()] == [16, 16]
    assert len(seen) == 1


@pytest.mark.parametrize(
    ("outer", "inner", "units"),
    [("max", "max", 8), (300_000, "max", 3), (600_000, 250_000, 2), (20_000, 400_000, 1)],
)
def test_the_tightest_v2_quota_caps_threads(machine, outer, inner, units):
    join_v2(machine, {"pod/cpu.max": f"{outer} 100000", "pod/job/cpu.max": f"{inner} 100000"})
    assert host.compute_units() == units


@pytest.mark.parametrize(("root", "group"), [("/", "pod"), ("/pod/job", "."), ("/pod", "job")])
def test_a_v1_quota_caps_threads_wherever_it_is_mounted(machine, root, group):
    files = {"cpu.cfs_quota_us": -1, "cpu.cfs_period_us": 100_000}
    write(machine / "v1/cpu,cpuacct", files)
    write(machine / "v1/cpu,cpuacct" / group, files | {"cpu.cfs_quota_us": 300_000})
    join_v1(machine, {}, root)
    assert host.compute_units() == 3


def test_a_new_affinity_or_quota_is_followed(machine, monkeypatch):
    monkeypatch.setattr(host, "_REFRESH_SECONDS", 0)
    assert host.compute_units() == 8
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1, 2})
    assert host.compute_units() == 3
    join_v2(machine, {"pod/cpu.max": "200000 100000"})
    assert host.compute_units() == 2


def test_pytorchs_thread_count_caps_the_default_but_not_the_setting(machine, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert (host.compute_units(), host.usable_cores()) == (3, 8)
    with settings.override(compute_units=5):
        assert host.compute_units() == 5


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's resource limits")
@pytest.mark.parametrize(("name", "field"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_free_memory_is_what_a_resource_limit_leaves(name, field):
    process, kind = psutil.Process(), getattr(psutil, name)
    before = process.rlimit(kind)
    process.rlimit(kind, (getattr(process.memory_info(), field) + 200 * MIB, before[1]))
    try:
        free = host.free_memory()
        assert 90 * MIB < free < 110 * MIB
        with ThreadPoolExecutor(1) as pool:  # With all of that taken, a thread can still start.
            taken = allocate((free,), torch.uint8)
            assert pool.submit(len, taken).result() == free
        with pytest.raises(OutOfMemoryError):
            allocate((200 * MIB,), torch.uint8)
    finally:
        process.rlimit(kind, before)


@pytest.mark.model
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's resource limits")
@pytest.mark.skipif(bool(torch.version.cuda), reason="CUDA's libraries alone exceed the limit")
def test_a_model_answers_from_a_smaller_cache_under_ulimit():
    cpus = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    command = f'ulimit -v 2560000 && exec taskset -c {cpus} "$0" -m braze generate "$@"'
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    arguments = [sys.executable, model, "hi", "--temperature", "0", "--max-tokens", "8"]
    result = subprocess.run(
        ["sh", "-c", command, *arguments],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.lower().startswith(("hello", "hi"))


def test_v2_memory_limits_count_page_cache_as_free(machine):
    files = {
        "pod/memory.max": 100 * MIB,
        "pod/memory.current": 90 * MIB,
        "pod/memory.stat": f"anon {60 * MIB}\nactive_file {10 * MIB}\ninactive_file {20 * MIB}",
        "pod/job/memory.max": 80 * MIB,
        "pod/job/memory.current": 5 * MIB,
    }
    join_v2(machine, files)
    assert (host.total_memory(), host.free_memory()) == (80 * MIB, 40 * MIB)


def test_v1_memory_limits_count_the_groups_below(machine):
    files = {
        "memory/pod/memory.limit_in_bytes": 100 * MIB,
        "memory/pod/memory.usage_in_bytes": 90 * MIB,
        "memory/pod/memory.stat": f"inactive_file 0\ntotal_inactive_file {20 * MIB}",
        "memory/pod/job/memory.limit_in_bytes": 9223372036854771712,
    }
    join_v1(machine, files)
    assert (host.total_memory(), host.free_memory()) == (100 * MIB, 30 * MIB)


@pytest.mark.skipif(sys.platform != "linux", reason="needs sched_setaffinity")
def test_a_forked_child_follows_its_own_affinity():
    code = """
import os, sys
from braze.runtime.processor import compute_units
compute_units()
if os.fork() == 0:
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    os._exit(compute_units())
sys.exit(100 + os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert subprocess.run([sys.executable, "-c", code], check=False, timeout=120).returncode == 101


@pytest.mark.parametrize(("listed", "present"), [("asimd asimddp sve", True), ("asimd", False)])
def test_the_arm_dot_product_is_read_from_linux(monkeypatch, listed, present):
    module = sys.modules["braze.runtime.processor"]
    monkeypatch.setattr("llvmlite.binding.get_host_cpu_features", lambda: {"neon": True})
    monkeypatch.setattr(module, "read_text", lambda _: f"processor\t: 0\nFeatures\t: fp {listed}\n")
    monkeypatch.setattr(module, "_sysctl", lambda _: "")
    assert ("dotprod" in module._features()) == present
