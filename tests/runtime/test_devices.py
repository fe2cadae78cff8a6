"""Choosing a device. Accelerators are simulated at PyTorch's interface."""

import pytest
import torch

from braze import settings
from braze.errors import ArgumentTypeError, DeviceError
from braze.runtime.devices import free_bytes, list_devices, resolve_device

CPU = torch.device("cpu")


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: None)


@pytest.fixture
def three_gpus(monkeypatch):
    stand_ins = {
        "current_accelerator": lambda check_available: torch.device("cuda"),
        "device_count": lambda: 3,
        "current_device_index": lambda: 2,
        "get_memory_info": lambda device: ([100, 900, 500][device.index], 1000),
        "memory_reserved": lambda device: 50,
        "memory_allocated": lambda device: 20,
    }
    for name, function in stand_ins.items():
        monkeypatch.setattr(torch.accelerator, name, function)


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
