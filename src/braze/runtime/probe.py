"""What a device says of itself."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import psutil
import torch

from braze.runtime.memory import ALIGNMENT
from braze.runtime.modules import module_of, on_device
from braze.runtime.processor import compute_units, processor, total_memory
from braze.system.host import driver_versions


@dataclass(frozen=True)
class DeviceProperties:
    """A device's figures. None means that it does not report one."""

    name: str | None = None
    capability: tuple[int, int] | None = None
    compute_units: int | None = None
    warp_size: int | None = None
    threads_per_block: int | None = None
    shared_memory_per_block: int | None = None
    total_memory: int | None = None
    alignment: int | None = None
    # Whether there is arithmetic in these types, as opposed to mere storage.
    fp16: bool | None = None
    bf16: bool | None = None
    int8_dot: bool | None = None
    flops: float | None = None  # Estimated from units and clock: float32, without matrix units.


# What CUDA, which most vendors follow, and XPU call each figure. The first one found counts.
_SPELLINGS = {
    "name": ("name",),
    "compute_units": ("multi_processor_count", "gpu_subslice_count", "max_compute_units"),
    "warp_size": ("warp_size",),
    "threads_per_block": ("max_threads_per_block", "max_work_group_size"),
    "shared_memory_per_block": (
        "shared_memory_per_block_optin",
        "shared_memory_per_block",
        "local_mem_size",
    ),
    "total_memory": ("total_memory",),
    "alignment": ("alignment", "texture_alignment"),
    "fp16": ("has_fp16",),
    "bf16": ("has_bfloat16_conversions",),
    "int8_dot": ("has_subgroup_matrix_multiply_accumulate",),
}
_DRIVERS = "nvidia", "amdgpu"
_NVIDIA_64_LANES = {(6, 0), (7, 0), (7, 2), (7, 5), (8, 0)}  # The rest have 128 to a unit.


def probe_cpu() -> DeviceProperties:
    """Describe the share of the host that this process may use."""
    host, threads = processor(), compute_units()
    lanes = 16 if "avx512f" in host.features else 8 if "avx2" in host.features else 4
    hertz = _cpu_hertz()
    return DeviceProperties(
        name=host.name,
        compute_units=threads,
        total_memory=_host_memory(),
        alignment=ALIGNMENT,
        fp16=bool(host.features & {"avx512fp16", "fullfp16"}),
        bf16=bool(host.features & {"avx512bf16", "bf16"}),
        int8_dot=bool(host.features & {"avxvnni", "avx512vnni", "dotprod"}),
        flops=threads * lanes * 4 * hertz if hertz else None,  # Two multiply-adds a cycle.
    )


@functools.cache
def probe_accelerator(device: torch.device) -> DeviceProperties:
    """Ask an accelerator's module for its figures, once."""
    module = module_of(device)
    if not hasattr(module, "get_device_properties"):
        budget = getattr(module, "recommended_max_memory", None)
        return DeviceProperties(total_memory=budget() if budget else None)
    with on_device(device):
        report = module.get_device_properties(device.index)
    figures = {field: _first(report, names) for field, names in _SPELLINGS.items()}
    if hasattr(report, "major"):
        figures["capability"] = (report.major, report.minor)
    found = DeviceProperties(**figures)
    return _with_nvidia_facts(found, report) if _is_nvidia(device, found) else found


def driver_version(device: torch.device) -> str:
    """Return text that changes with a device's driver."""
    module = module_of(device)
    describe = getattr(module, "get_device_properties", lambda _: None)
    reported = getattr(describe(device.index), "driver_version", "")
    return " ".join([str(reported), *driver_versions([*_DRIVERS, device.type])])


def _first(report: object, names: tuple[str, ...]) -> Any:
    values = [getattr(report, name, None) for name in names]
    # A driver gives 0 for a size that it does not know, while False is an answer.
    return next((value for value in values if value or value is False), None)


def _is_nvidia(device: torch.device, found: DeviceProperties) -> bool:
    """AMD's and Iluvatar's devices are called cuda too, but number their capabilities apart."""
    brands = ("NVIDIA", "Tesla", "Quadro", "GeForce")
    return device.type == "cuda" and (found.name or "").startswith(brands)


def _with_nvidia_facts(found: DeviceProperties, report: object) -> DeviceProperties:
    capability = found.capability or (0, 0)
    lanes = (found.compute_units or 0) * (64 if capability in _NVIDIA_64_LANES else 128)
    return replace(
        found,
        fp16=capability >= (5, 3),
        bf16=capability >= (8, 0),
        int8_dot=capability >= (6, 1),
        flops=lanes * 2e3 * getattr(report, "clock_rate", 0) or None,  # The clock is in kHz.
    )


_host_memory = functools.cache(total_memory)


@functools.cache
def _cpu_hertz() -> float | None:
    try:
        clock = psutil.cpu_freq()
    except (AttributeError, NotImplementedError, OSError):  # Not every system tells.
        return None
    return (clock.max or clock.current) * 1e6 if clock else None
