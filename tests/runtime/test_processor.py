"""Probes of the host, and the limits that affinity and control groups put on it."""

import importlib
import os
import struct
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
import torch

from braze import settings
from braze.errors import BrazeWarning, OutOfMemoryError
from braze.runtime.memory import allocate
from braze.system import cgroups, cpus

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
    monkeypatch.setattr(cpus, "_DEVICES", tmp_path)
    monkeypatch.setattr(cpus, "sys", SimpleNamespace(platform="linux"))
    monkeypatch.setattr(cpus, "_auxiliary_word", lambda kind: 0)
    monkeypatch.setattr(cgroups, "_PROC", tmp_path / "proc")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)), raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 16)
    monkeypatch.setattr(host, "_cpu_limits", host._CpuLimits())
    host._core_count.cache_clear()
    yield tmp_path
    host._core_count.cache_clear()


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


@pytest.mark.parametrize(("allowed", "units"), [(range(16), 8), ([0, 1, 2], 3), ([0, 8, 1, 9], 2)])
def test_the_default_is_the_physical_cores_within_the_affinity(
    machine, monkeypatch, allowed, units
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(allowed))
    assert host.compute_units() == units


@pytest.mark.parametrize(("allowed", "units"), [(range(16), 3), ([0, 8, 5], 1), (range(3, 8), 5)])
def test_intels_efficiency_cores_count_only_alone(machine, monkeypatch, allowed, units):
    # Arrow Lake H lists its low-power ones apart.
    write(machine, {"cpu_atom/cpus": "3-6,11-14", "cpu_lowpower/cpus": "7,15"})
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(allowed))
    assert host.compute_units() == units


@pytest.mark.parametrize(
    ("capacities", "units"),
    [
        ([414] * 4 + [1024] * 4, 4),
        ([280] * 3 + [620] * 4 + [1024], 5),  # Only the slowest of three kinds is left out.
        ([718, 731] * 2 + [997, 1024] * 2, 8),
        ([1024] * 8, 8),
    ],
)
def test_arms_little_cores_are_left_out(machine, capacities, units):
    write(machine, {f"system/cpu/cpu{n}/cpu_capacity": capacities[n % 8] for n in range(16)})
    assert host.compute_units() == units


def test_macos_is_asked_for_its_performance_cores(machine, monkeypatch):
    figures = {
        "hw.perflevel0.physicalcpu": 6,
        "hw.perflevel0.l1dcachesize": 131072,
        "hw.l1dcachesize": 65536,
        "hw.l2cachesize": 4 * MIB,
        "hw.optional.arm.FEAT_DotProd": 1,
        "hw.optional.arm.FEAT_I8MM": 0,
    }

    def sysctl(command, **_):
        return SimpleNamespace(stdout=f"{figures.get(command[-1], '')}\n")

    monkeypatch.setattr(cpus.sys, "platform", "darwin")
    monkeypatch.setattr(cpus, "subprocess", SimpleNamespace(run=sysctl))
    monkeypatch.setattr(os, "cpu_count", lambda: 10)
    assert host.compute_units() == 6
    assert cpus.cache_sizes() == {1: 131072, 2: 4 * MIB}
    assert cpus.arm_features() == {"dotprod"}


@pytest.mark.parametrize(
    ("cores", "affinity", "units"),
    [
        ([(1, 0b11, 0), (1, 0b1100, 0), (0, 16, 0), (0, 32, 0), (0, 64, 0)], range(7), 2),
        ([(1, 0b11, 0), (1, 0b1100, 0), (0, 16, 0), (0, 32, 0), (0, 64, 0)], [4, 5, 6], 3),
        ([(0, 0b11, 0), (0, 0b1100, 0), (0, 0b11, 1), (0, 3 << 62, 1)], range(4), 4),
    ],
    ids=["hybrid", "only efficiency cores", "two groups"],
)
def test_windows_is_asked_for_its_performance_cores(machine, monkeypatch, cores, affinity, units):
    """The records are SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX, as winnt.h lays it out."""
    records = b"".join(
        struct.pack("<IIBB20xHQH6x", 0, 48, 0, efficiency_class, 1, mask, group)
        for efficiency_class, mask, group in cores
    )
    monkeypatch.setattr(cpus.sys, "platform", "win32")
    monkeypatch.setattr(cpus, "_logical_processor_information", {0: records}.get)
    monkeypatch.setattr(cpus, "_windows_cores", cpus._windows_cores.__wrapped__)
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda _: affinity, raising=False)
    assert host.compute_units() == units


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
    two = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    command = f'ulimit -v 2560000 && exec taskset -c {two} "$0" -m braze generate "$@"'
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


@pytest.mark.parametrize(
    ("hwcap", "hwcap2", "features"),
    [
        (0x8FF, 0, set()),
        (0x119FFF, 0, {"dotprod"}),
        (0x119FFF, 0x6000, {"dotprod", "i8mm", "bf16"}),
    ],
)
def test_arms_features_are_read_from_linux(machine, monkeypatch, hwcap, hwcap2, features):
    monkeypatch.setattr(cpus, "_auxiliary_word", {16: hwcap, 26: hwcap2}.get)
    assert cpus.arm_features() == features
