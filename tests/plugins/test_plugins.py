"""Plugins as users meet them: installed packages, found through their entry points."""

import json
import re
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from braze import ops, runtime, settings
from braze.cli import main
from braze.errors import BrazeWarning, DeviceError
from braze.ops import dispatch, plugins, selection

EXAMPLE = Path(__file__).parents[2] / "examples" / "plugin"
X = torch.randn(5, 131, generator=torch.Generator().manual_seed(0))
HEADER = "from braze.ops.plugins import Plugin, calls\n"


@pytest.fixture(autouse=True)
def _forget_plugins():
    def forget():
        for cached in (plugins.installed, selection._named, selection.choose):
            cached.cache_clear()

    forget()
    yield
    forget()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder that pip has installed the example into."""
    folder = tmp_path_factory.mktemp("plugin")
    source = shutil.copytree(EXAMPLE, folder / "source")  # Building litters its folder.
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    command = [sys.executable, "-m", "pip", "install", *offline, "--no-cache-dir", "--quiet"]
    subprocess.run([*command, "--target", folder / "site", source], check=True, timeout=120)
    return folder / "site"


@pytest.fixture
def example(site, monkeypatch):
    monkeypatch.syspath_prepend(site)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lay a one-file plugin out as an installer would."""

    def install(name, code):
        module, record = f"plugin_{name}", tmp_path / f"plugin_{name}-1.dist-info"
        (tmp_path / f"{module}.py").write_text(code)
        record.mkdir()
        (record / "METADATA").write_text(f"Name: {module}\nVersion: 1\n")
        (record / "entry_points.txt").write_text(f"[braze.backends]\n{name} = {module}:plugin\n")
        monkeypatch.syspath_prepend(tmp_path)

    yield install
    for path in tmp_path.glob("*.py"):
        sys.modules.pop(path.stem, None)


@pytest.fixture
def braze(monkeypatch, capsys):
    """Run a command in this process. Returns its exit value, stdout and stderr."""

    def braze(*arguments):
        monkeypatch.setattr(sys, "argv", ["braze", *arguments])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, *capsys.readouterr()

    monkeypatch.setenv("BRAZE_DEVICE", "cpu")
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
    return braze


def backend_of(operator, *arguments):
    with dispatch.watch() as names:
        operator(*arguments)
    return names.pop()


@pytest.mark.filterwarnings("error::braze.errors.BrazeWarning")
def test_the_example_takes_one_operator_and_leaves_the_rest(example):
    assert backend_of(ops.rms_norm, X) == "example"
    assert backend_of(ops.layer_norm, X) == "cpu"
    assert backend_of(ops.linear, X, ops.pack_weight(X, "none")) == "cpu"
    with settings.override(backend="cpu"):
        assert backend_of(ops.rms_norm, X) == "cpu"
    with pytest.raises(DeviceError, match="not run on meta"), settings.override(backend="example"):
        ops.rms_norm(X.to("meta"))


@pytest.mark.parametrize(("features", "backend"), [((), "cpu"), (("allowed",), "masks")])
def test_a_plugin_gets_no_field_that_it_has_not_claimed(install, features, backend):
    kernels = "{calls.Sample: lambda call, outs: outs[0].zero_()}"
    install("masks", f"{HEADER}plugin = Plugin('', 'cpu', {kernels}, features={features})")
    zeros, allowed = torch.zeros(5), torch.full((5, 5), 2, dtype=torch.int32)
    arguments = X, zeros, zeros.int(), zeros + 1, zeros, zeros
    assert backend_of(ops.sample, *arguments) == "masks"
    assert backend_of(lambda: ops.sample(*arguments, allowed=allowed)) == backend


def test_a_plugins_kernel_replays_in_a_graph(example):
    x = X.clone()
    with runtime.record() as graph:
        out = ops.rms_norm(x, None, 1e-5)
    x.add_(1)
    graph.replay()
    torch.testing.assert_close(out, F.rms_norm(X + 1, (131,), eps=1e-5))


def test_the_example_shows_in_info_and_passes_the_check(example, braze):
    assert re.search(r"example +RMSNorm by PyTorch.*Norm on cpu", braze("info")[1])
    code, out, _ = braze("check", "--backend", "example", "--operator", "norm")
    assert code == 0
    assert re.search(r"norm +cpu, example +(\d+)/\1 +\S+e-\d+ +\S+e-\d+ +[\d.]+x +ok", out)


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [("None", r"error \S+, over"), ("1 / 0", "ZeroDivisionError")],
    ids=["ignores eps", "raises"],
)
def test_a_wrong_plugin_fails_the_check(install, braze, mistake, complaint):
    install("wrong", (EXAMPLE / "braze_example.py").read_text().replace("call.eps", mistake))
    code, out, err = braze("check", "--operator", "norm", "--operator", "fused")
    assert code == 1
    assert re.search(r"\nnorm .* FAILED\nfused +cpu .* ok\n", out)
    assert re.match(f"norm padded centred=False .*: {complaint}", err)


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("import an_absent_driver", "ModuleNotFoundError"),
        ("raise SystemExit('no licence')", "no licence"),
        ("plugin = 3", "neither a Plugin nor"),
        (HEADER + "plugin = Plugin('', 'cpu', {'norm': print})", "such as calls.Norm"),
    ],
)
def test_a_plugin_that_fails_to_load_breaks_nothing_else(example, install, braze, code, reason):
    install("broken", code)
    with pytest.warns(BrazeWarning, match=f"broken failed to load.*{reason}") as caught:
        names = [backend_of(operator, X) for operator in (ops.rms_norm, ops.layer_norm)]
    assert (names, len(caught)) == (["example", "cpu"], 1)
    assert reason in json.loads(braze("info", "--json")[1])["backends"]["broken"]
    assert re.match(f"braze: error: .*{reason}", braze("check", "--backend", "broken")[0])


def test_a_plugin_cannot_take_a_built_in_name(install):
    install("cpu", HEADER + "plugin = Plugin('', 'cpu', {calls.Norm: print})")
    with pytest.warns(BrazeWarning, match="the name cpu is taken"):
        assert ops.rms_norm(X).square().mean() == pytest.approx(1, abs=1e-3)


def test_a_whole_backend_packs_and_runs_everything(example, install):
    install("whole", "from braze.backends.reference import ReferenceBackend as plugin")
    with pytest.warns(BrazeWarning, match="example, whole all serve cpu"):
        assert backend_of(ops.rms_norm, X) == "example"
    with settings.override(backend="whole"):
        assert backend_of(ops.pack_weight, X, "int8") == backend_of(ops.linear, X, X) == "whole"


@pytest.mark.parametrize(
    ("option", "message"),
    [("--backend", "auto, cpu"), ("--device", "Present: cpu"), ("--operator", "there are linear")],
)
def test_check_lists_the_choices_for_a_wrong_name(braze, option, message):
    code, out, _ = braze("check", option, "nonsense")
    assert (message in code, out) == (True, "")
