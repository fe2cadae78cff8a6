"""Keeps the tests apart from the user's settings and kernel cache, and from each other."""

import gc
import os
import signal
import sys
import tempfile

import hypothesis
import pytest
import torch

from braze import errors
from braze.ops import launch_cache
from braze.settings import Settings

hypothesis.settings.register_profile("braze", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("braze")

collect_ignore = ["cli/test_terminal.py"] if sys.platform == "win32" else []  # It needs termios.


def pytest_configure(config):
    # Not a fixture: collection already imports modules that read settings.
    aliases = {alias for name in Settings.model_fields for alias in Settings.about(name).aliases}
    environment = pytest.MonkeyPatch()
    inherited_cache = os.environ.get("BRAZE_CACHE_DIR")
    for variable in list(os.environ):
        if variable.startswith("BRAZE_") or variable in aliases:
            environment.delenv(variable)
    if not torch.accelerator.is_available():  # Triton reads this once, as it is imported.
        environment.setenv("TRITON_INTERPRET", "1")
    # A shell starts its background jobs with Ctrl-C ignored, and their children inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if config.getoption("numprocesses", None):  # An idle thread that spins slows the other workers.
        environment.setenv("OMP_WAIT_POLICY", "passive")
    if hasattr(config, "workerinput"):  # pytest-xdist's workers compile each kernel once in all.
        environment.setenv("BRAZE_CACHE_DIR", inherited_cache)
    else:
        cache = tempfile.TemporaryDirectory(prefix="braze-kernels-")
        environment.setenv("BRAZE_CACHE_DIR", cache.name)
        config.add_cleanup(cache.cleanup)
    config.add_cleanup(environment.undo)
    config.add_cleanup(gc.unfreeze)  # Or Triton reports its frozen objects as leaks.


@pytest.fixture(autouse=True, scope="module")
def _freeze_imports():
    """Each first load of a model collects garbage, and would walk all of transformers to do so."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _launch_anew(request):
    """A cached launch would pass by whatever a test patches, such as the target."""
    if "monkeypatch" in request.fixturenames:
        request.getfixturevalue("monkeypatch").setattr(launch_cache, "CAPACITY", 0)


@pytest.fixture(autouse=True)
def _forget_warnings():
    errors._warned.clear()
