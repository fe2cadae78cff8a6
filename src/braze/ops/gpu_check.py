"""Checking the Triton kernels on a GPU before they are first chosen for it.

The check has a process of its own, since a bad kernel can crash its process, hang it, or leave its
device unusable. A verdict holds for one model of device, driver and version of the software.
"""

import json
import os
import subprocess
import sys
from functools import cache
from importlib import import_module

import torch

from braze.runtime.cache import kernel_cache, source_digest
from braze.runtime.modules import module_of
from braze.runtime.probe import driver_version, probe_accelerator
from braze.settings.environment import is_setting
from braze.system.processes import crash_name, same_packages

_PROGRAM = ("-m", "braze.conformance.smoke")
_TIMEOUT_SECONDS = 300


class _NoVerdictError(Exception):
    """The check did not finish, for a reason that may pass, such as a full device."""


@cache
def failure_on(device: torch.device) -> str:
    """Why the Triton kernels must not run on `device`, or "" if they passed."""
    key = _cache_key(device)
    if (stored := kernel_cache().get(key)) is not None:
        return stored.decode()
    try:
        failure = _run_check(device)
    except _NoVerdictError as error:
        return f"it did not finish: {error}"
    kernel_cache().put(key, failure.encode(), "check", probe_accelerator(device).name or "")
    return failure


def _cache_key(device: torch.device) -> str:
    found = probe_accelerator(device)
    hardware = device.type, found.name, found.capability, driver_version(device)
    software = torch.__version__, import_module("triton").__version__
    sources = source_digest("backends", "conformance", "expr", "ops")
    return f"check of the Triton kernels on {hardware} with {software} {sources}"


def _run_check(device: torch.device) -> str:
    # A vendor's plugin registers its devices as it is imported.
    plugin = getattr(module_of(device), "__name__", "torch").partition(".")[0]
    # The check sees the same packages as this process, and default settings.
    environment = {name: text for name, text in os.environ.items() if not is_setting(name)}
    try:
        result = subprocess.run(
            [sys.executable, "-P", *_PROGRAM, str(device), plugin],
            env=environment | same_packages(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise _NoVerdictError(f"it took over {_TIMEOUT_SECONDS} s") from None
    except OSError as error:
        raise _NoVerdictError(error) from error
    for line in result.stdout.splitlines():
        if line.startswith('{"failure": '):  # Drivers print too.
            return str(json.loads(line)["failure"])
    if crash := crash_name(result.returncode):
        return f"it crashed with {crash}"
    last_line = result.stderr.strip().rpartition("\n")[2]
    raise _NoVerdictError(last_line or f"exit status {result.returncode}")
