"""The top-level package: free to import, and complete once used."""

import subprocess
import sys

import pytest

import braze


def run(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)


def test_importing_loads_nothing_and_prints_nothing():
    result = run(
        "import importlib, sys, typing; before = set(sys.modules); import braze;"
        "print(set(sys.modules) - before)"
    )
    assert (result.stdout, result.stderr) == ("{'braze'}\n", "")


def test_settings_need_neither_torch_nor_llvm():
    result = run(
        "import sys, braze; braze.settings.describe();"
        "print({'torch', 'llvmlite', 'numpy'} & set(sys.modules))"
    )
    assert result.stdout == "set()\n"


@pytest.mark.parametrize("name", braze.__all__)
def test_every_public_name_loads(name):
    assert getattr(braze, name) is not None
    assert name in dir(braze)


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="no attribute 'LMM'"):
        _ = braze.LMM
