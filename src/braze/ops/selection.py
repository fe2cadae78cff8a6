"""Which backends exist, and which of them a name and a device mean, and where models run."""

from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import NamedTuple

import torch

from braze import settings
from braze.backends.base import Backend, calls
from braze.backends.reference import ReferenceBackend
from braze.errors import DeviceError, SettingError, warn_once
from braze.ops import gpu_check, plugins
from braze.ops.plugins import Broken, Overlay
from braze.runtime.devices import DeviceLike, free_bytes, list_devices, resolve_device

REFERENCE = ReferenceBackend()


def _load_cpu() -> Backend:
    from braze.backends.cpu import CpuBackend  # Loading LLVM takes a while.

    return CpuBackend()


def _load_triton() -> Backend:
    if find_spec("triton") is None:
        raise DeviceError("the triton backend needs Triton: in a clone, pip install '.[gpu]'")
    try:
        from braze.backends.triton import TritonBackend
    except ImportError as error:
        raise DeviceError(f"the triton backend does not load: {error}") from error
    backend: Backend = TritonBackend()
    return backend


_BUILT_IN: dict[str, Callable[[], Backend]] = {
    "cpu": _load_cpu,
    "triton": _load_triton,
    "reference": lambda: REFERENCE,
}


class Choice(NamedTuple):
    """A device's backend, and the plugin, if any, whose kernels go before that backend's."""

    backend: Backend
    overlay: Overlay | None = None


@cache
def choose(name: str, device: torch.device) -> Choice:
    """What the backend setting `name` means on a device."""
    found = plugin_for(device) if name == "auto" else _named(name)
    if found is None:
        return Choice(_built_in_for(device))
    if not found.serves(device):
        raise DeviceError(f"the {name} backend does not run on {device}")
    return Choice(_built_in_for(device), found) if isinstance(found, Overlay) else Choice(found)


def select_device(name: DeviceLike = None) -> torch.device:
    """Where a model runs. "auto" is the freest accelerator that has tuned kernels, else the CPU.

    Plain PyTorch widens each whole matrix on each call, so the CPU's kernels come before it.
    """
    current = settings.current()
    name = current.device if name is None else name
    if str(name).strip().lower() != "auto":
        return resolve_device(name)
    cpu, *accelerators = list_devices()
    usable = [device for device in accelerators if _is_fast(current.backend, device)]
    return max(usable, key=free_bytes, default=cpu)


def _is_fast(name: str, device: torch.device) -> bool:
    found = plugin_for(device) if name == "auto" else _named(name)
    if found is not None and not found.serves(device):
        return False
    if isinstance(found, Backend) or (found and calls.Linear in found.plugin.kernels):
        return True
    if device.type == "mps":  # No Triton drives it, so there is nothing for the user to mend.
        return False
    if problem := _triton_problem(device):
        warn_once(f'device "auto" passes over {device.type}: {problem}')
    return not problem


def backend_names() -> list[str]:
    return [*_BUILT_IN, *plugins.installed()]


def describe(name: str) -> str:
    """One line on a backend, or on why it cannot be used."""
    try:
        found = _named(name)
    except DeviceError as error:
        return f"unavailable: {error}"
    return found.describe()


@cache
def _named(name: str) -> Backend | Overlay:
    if name in _BUILT_IN:
        return _BUILT_IN[name]()
    found = plugins.installed().get(name)
    if found is None:
        allowed = ", ".join(["auto", *backend_names()])
        raise SettingError(f"BRAZE_BACKEND is {name!r}; it must be one of {allowed}")
    if isinstance(found, Broken):
        raise DeviceError(found.reason)
    return found


def plugin_for(device: torch.device) -> Backend | Overlay | None:
    """The installed plugin that "auto" takes for a device, if any."""
    loaded = [each for each in plugins.installed().values() if not isinstance(each, Broken)]
    serving = [each for each in loaded if each.serves(device)]
    if len(serving) > 1:
        names = ", ".join(each.name for each in serving)
        warn_once(f"plugins {names} all serve {device.type}; using the first (see BRAZE_BACKEND)")
    return serving[0] if serving else None


def _built_in_for(device: torch.device) -> Backend:
    if device.type == "cpu":
        return choose("cpu", device).backend
    if reason := _triton_problem(device):
        warn_once(f"Braze has no tuned kernels for {device.type}, and uses plain PyTorch: {reason}")
        return REFERENCE
    return choose("triton", device).backend


def _triton_problem(device: torch.device) -> str:
    """Why the Triton kernels are not chosen for `device`, or "". Its index is left out."""
    try:
        choose("triton", device)
    except DeviceError as error:
        return str(error).replace(str(device), device.type)  # One warning for all of a kind.
    if failure := gpu_check.failure_on(device):
        return (
            f"the Triton kernels did not pass their check ({failure}). "
            "`braze check` shows more, and BRAZE_BACKEND=triton uses them unchecked"
        )
    return ""
