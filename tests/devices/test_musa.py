"""Runs the checks that need the `musa` double, in a process of their own."""

import os
import subprocess
import sys
from pathlib import Path

from tests.llm.families import write_family

MODELS = {"llama": "int4", "gemma3": "none", "granitemoe": "int8", "qwen2_vl": "none"}
MODELS_VARIABLE = "MODELS_FOR_MUSA"


def test_the_runtime_and_the_layers_on_a_vendors_devices(tmp_path):
    for family in MODELS:
        write_family(tmp_path / family, family)
    checks = Path(__file__).with_name("on_musa.py")
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", str(checks)],
        cwd=checks.parents[2],
        env=os.environ | {MODELS_VARIABLE: str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr
