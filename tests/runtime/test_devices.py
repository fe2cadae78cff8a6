"""Choosing a device. Accelerators are simulated at PyTorch's interface."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from braze import settings
from braze.errors import ArgumentTypeError, DeviceError, SettingError
from braze.runtime import probe
from braze.runtime.devices import free_bytes, list_devices, properties, resolve_device
from braze.runtime.processor import compute_units
from braze.settings import scope

CPU = torch.device("cpu")


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: None)
    for module in (torch.cuda, torch.xpu, torch.mps):
        monkeypatch.setattr(module, "is_available", lambda: False)
    monkeypatch.setattr(scope, "_fixed", {})


# Figures as the makers publish them, under the names that PyTorch gives them.
A100 = SimpleNamespace(
    name="NVIDIA A100-SXM4-40GB",
    major=8,
    minor=0,
    multi_processor_count=108,
    warp_size=32,
    shared_memory_per_block=48 << 10,
    shared_memory_per_block_optin=163 << 10,
    clock_rate=1_410_000,
)
T4 = SimpleNamespace(name="Tesla T4", major=7, minor=5, multi_processor_count=40)
MI300 = SimpleNamespace(name="AMD Instinct MI300X", major=9, minor=4, warp_size=64)


@pytest.fixture
def three_gpus(monkeypatch, no_gpu):
    current = [2]

    @contextlib.contextmanager
    def device(index):
        current.append(index)
        yield
        current.pop()

    stand_ins = {
        "is_available": lambda: True,
        "device_count": lambda: 3,
        "device": device,
        "current_device": lambda: current[-1],
        "mem_get_info": lambda: ([100, 900, 500][current[-1]], 1000),
        "memory_reserved": lambda: 50,
        "memory_allocated": lambda: 20,
        "get_device_properties": lambda index: [A100, T4, MI300][index],
    }
    for name, function in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, function)
    probe.probe_accelerator.cache_clear()
    yield
    probe.probe_accelerator.cache_clear()


@pytest.mark.parametrize("name", [None, "auto", "cpu", " CPU", "cpu:0", CPU])
def test_without_an_accelerator_everything_is_the_cpu(no_gpu, name):
    assert resolve_device(name) == CPU
    assert list_devices() == [CPU]
    assert free_bytes(CPU) > 0


@pytest.mark.parametrize("name", ["cuda", "meta", "gpu", "cpu:1", "", torch.device("cuda:0")])
def test_an_absent_device_is_an_error_that_lists_those_present(no_gpu, name):
    with pytest.raises(DeviceError, match=rf"'{name}'\. Present: cpu\.$"):
        resolve_device(name)


def test_auto_takes_the_accelerator_with_most_free_memory(three_gpus):
    assert resolve_device("auto") == torch.device("cuda:1")
    assert free_bytes(torch.device("cuda:1")) == 930


def test_a_named_accelerator_must_exist(three_gpus):
    assert resolve_device("cuda") == torch.device("cuda:2")
    assert resolve_device("cuda:0") == torch.device("cuda:0")
    with pytest.raises(DeviceError, match="Present: cpu, cuda:0, cuda:1, cuda:2"):
        resolve_device("cuda:3")


def test_an_argument_beats_the_setting(three_gpus):
    with settings.override(device="cuda:0"):
        assert resolve_device(None) == torch.device("cuda:0")
        assert resolve_device("cpu") == CPU


def test_a_number_is_not_a_device():
    with pytest.raises(ArgumentTypeError, match="not 0"):
        resolve_device(0)


def test_visible_devices_hides_the_others_for_good(three_gpus, monkeypatch):
    monkeypatch.setenv("BRAZE_VISIBLE_DEVICES", "2,0")
    assert list(map(str, list_devices())) == ["cpu", "cuda:2", "cuda:0"]
    assert resolve_device("auto") == torch.device("cuda:2")
    with pytest.raises(DeviceError, match="Present: cpu, cuda:2, cuda:0"):
        resolve_device("cuda:1")
    monkeypatch.setenv("BRAZE_VISIBLE_DEVICES", "all")
    with pytest.raises(SettingError, match=r"fixed at 2,0 .* change to all"):
        list_devices()


def test_a_visible_device_must_exist(three_gpus):
    with settings.override(visible_devices=[0, 3]), pytest.raises(DeviceError, match="rator 3"):
        list_devices()


def test_properties_are_what_each_device_reports(three_gpus):
    a100, t4, mi300 = (properties(f"cuda:{index}") for index in range(3))
    assert (a100.capability, a100.compute_units, a100.warp_size) == ((8, 0), 108, 32)
    assert a100.shared_memory_per_block == 163 << 10
    assert a100.flops == pytest.approx(19.5e12, rel=0.01)
    assert (a100.bf16, t4.bf16, t4.int8_dot, t4.flops) == (True, False, True, None)
    assert (mi300.warp_size, mi300.compute_units, mi300.bf16) == (64, None, None)


def test_settings_replace_what_a_gpu_reports(three_gpus, monkeypatch):
    monkeypatch.setenv("VLLM_BR_DEVICE_SPC_NUM", "16")
    with settings.override(warp_size=64):
        found = properties("cuda:0")
    assert (found.compute_units, found.warp_size, properties("cuda:0").warp_size) == (16, 64, 32)


def test_the_cpu_has_threads_and_no_warps():
    found = properties("cpu")
    assert (found.compute_units, found.warp_size) == (compute_units(), None)
    assert found.total_memory >= free_bytes(CPU)
