"""Standing in for TRELLIS's package: imports, switches and variables. And the example."""

import importlib
import os
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import trimesh
from matplotlib.image import imread

import braze.sparse as sp
from braze import settings
from braze.errors import BrazeWarning, SettingError, StateError
from braze.sparse import switches

EXAMPLE = Path(__file__).parents[2] / "examples/sparse_shape.py"
MODEL = """
import trellis.modules.sparse.attention
from ..modules import sparse as sp
from ..modules.sparse.basic import SparseTensor
from ..modules.sparse.transformer import ModulatedSparseTransformerCrossBlock as Block

attention = trellis.modules.sparse.attention
"""
SUBMODULES = [
    "basic",
    "norm",
    "nonlinearity",
    "linear",
    "conv",
    "spatial",
    "attention",
    "transformer",
    "transformer.blocks",
    "transformer.modulated",
]


@pytest.fixture(autouse=True)
def _restore(monkeypatch):
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    with mock.patch.dict(os.environ), mock.patch.dict(switches._chosen):
        yield
    for name in list(sys.modules):
        if name.partition(".")[0] in ("trellis", "spconv", "cumm"):
            del sys.modules[name]


@pytest.fixture
def trellis(tmp_path, monkeypatch):
    """A checkout laid out like TRELLIS's."""
    root = tmp_path / "trellis"
    (root / "modules/sparse").mkdir(parents=True)
    (root / "models").mkdir()
    (root / "__init__.py").write_text("")
    (root / "models/flow.py").write_text(MODEL)
    (root / "modules/sparse/__init__.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)


def test_trellis_imports_our_very_modules(trellis):
    sp.install()
    flow = importlib.import_module("trellis.models.flow")
    sp.install()
    assert flow.sp is sp
    assert flow.SparseTensor is sp.SparseTensor
    assert flow.Block is sp.transformer.ModulatedSparseTransformerCrossBlock
    assert flow.attention is sp.attention
    for name in SUBMODULES:
        module = importlib.import_module(f"trellis.modules.sparse.{name}")
        assert module.__spec__.name == f"braze.sparse.{name}"
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("trellis.modules.sparse.absent")


def test_installing_too_late_is_an_error(trellis):
    importlib.import_module("trellis.modules.sparse")
    with pytest.raises(StateError, match="before importing TRELLIS"):
        sp.install()


def test_a_real_spconv_that_is_in_use_stays_whole(trellis, tmp_path, monkeypatch):
    monkeypatch.setattr("braze.errors._warned", set())
    for file in ("spconv/__init__.py", "spconv/utils.py", "cumm/__init__.py"):
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).touch()
    importlib.invalidate_caches()
    importlib.import_module("spconv")
    with pytest.warns(BrazeWarning, match="spconv is not replaced"):
        sp.install()
    for name in ("spconv.utils", "cumm"):
        assert Path(importlib.import_module(name).__file__).is_relative_to(tmp_path)
    assert importlib.import_module("trellis.models.flow").sp is sp


@pytest.mark.parametrize(
    ("given", "flash_attn", "expected"),
    [("", None, "sdpa"), ("naive", None, "naive"), ("", mock.Mock(), "")],
)
def test_dense_layers_get_sdpa_if_they_need_it(monkeypatch, given, flash_attn, expected):
    monkeypatch.setitem(sys.modules, "flash_attn", flash_attn)
    os.environ["ATTN_BACKEND"] = given
    sp.install()
    assert os.environ["ATTN_BACKEND"] == expected


@torch.no_grad()
def test_switches_change_their_names_and_no_result(scatter):
    net = torch.nn.Sequential(sp.SparseConv3d(16, 16, 3), sp.SparseMultiHeadAttention(16, 2))
    expected = net(scatter([60], 16)).feats
    assert (sp.BACKEND, sp.ATTN, sp.DEBUG) == ("spconv", "flash_attn", False)
    os.environ.update(SPARSE_BACKEND="torchsparse", ATTN_BACKEND="xformers", SPCONV_ALGO="native")
    sp.set_debug(True)
    assert (sp.BACKEND, sp.ATTN, sp.DEBUG) == ("torchsparse", "xformers", True)
    assert settings.current().debug
    assert torch.equal(net(scatter([60], 16)).feats, expected)
    sp.set_backend("spconv")
    sp.set_attn("flash_attn")
    sp.set_debug(False)
    assert (sp.BACKEND, sp.ATTN, sp.DEBUG) == ("spconv", "flash_attn", False)


@pytest.mark.parametrize("setter", [sp.set_backend, sp.set_attn, sp.set_debug])
def test_a_typo_in_a_call_is_an_error(setter):
    with pytest.raises(SettingError, match=r"'spcnov' is not valid\. Allowed"):
        setter("spcnov")


@pytest.mark.parametrize(
    "variable",
    ["SPARSE_BACKEND", "SPARSE_ATTN_BACKEND", "ATTN_BACKEND", "SPARSE_DEBUG", "SPCONV_ALGO"],
)
def test_a_typo_in_a_variable_is_an_error(variable):
    os.environ[variable] = "spcnov"
    for call in (sp.install, lambda: sp.SparseConv3d(1, 1, 3), lambda: importlib.reload(sp)):
        with pytest.raises(SettingError, match=f"{variable}='spcnov'"):
            call()


@pytest.mark.parametrize("shape", [None, "mesh.glb", "cloud.ply"])
def test_example(tmp_path, monkeypatch, capsys, shape):
    sphere = trimesh.creation.icosphere(4)
    sphere.export(tmp_path / "mesh.glb")
    trimesh.PointCloud(sphere.vertices).export(tmp_path / "cloud.ply")
    monkeypatch.chdir(tmp_path)
    arguments = ["--resolution=12", "--steps=8", *filter(None, [shape])]
    monkeypatch.setattr(sys, "argv", ["example", *arguments])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    words = capsys.readouterr().out.split()
    assert float(words[words.index("after") - 1]) < float(words[words.index("before") - 1])
    assert imread("sparse_shape.png").std() > 0.05
