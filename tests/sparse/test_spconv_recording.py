"""`spconv` against a recording of the real package, under the names that its users import.

To record again, install spconv's CPU build and run this file with Python.
"""

import importlib
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import braze.sparse

RECORDING = Path(__file__).with_suffix(".safetensors")


def networks(spconv):
    """Quirks that a dense oracle does not show are here: 1x1 weights, pooling from zero."""
    unet = spconv.SparseSequential(
        spconv.SubMConv3d(5, 5, (3, 1, 5), padding=1, dilation=(2, 1, 1), indice_key="fine"),
        nn.BatchNorm1d(5),
        spconv.SparseConv3d(5, 5, 3, 2, (0, 1, 1), indice_key="down"),
        spconv.SparseMaxPool3d(2, indice_key="pool"),
        spconv.SubMConv3d(5, 3, 1, padding=1),
        spconv.SparseConv3d(3, 5, 1),
        spconv.SparseInverseConv3d(5, 5, 2, "pool"),
        spconv.SparseInverseConv3d(5, 5, 3, "down"),
    )
    flat = spconv.SparseSequential(
        spconv.SparseConv2d(5, 5, 1, 2), spconv.SparseConvTranspose2d(5, 5, 3, 2, 1, dilation=2)
    )
    four = spconv.SparseSequential(spconv.SubMConv4d(5, 5, 3), spconv.SparseConv4d(5, 5, 2, 2))
    return nn.ModuleList([flat, unet, four])


@torch.no_grad()
def results(checkpoint):
    """Each network's output on voxels from the voxeliser, sorted, as OpenPCDet makes them."""
    spconv, utils, tv = map(
        importlib.import_module, ("spconv.pytorch", "spconv.utils", "cumm.tensorview")
    )
    nets, found = networks(spconv), {}
    nets.load_state_dict({name: value for name, value in checkpoint.items() if name != "points"})
    for ndim, net in enumerate(nets, 2):
        sizes, bounds = [0.1, 0.2, 0.15, 0.3][:ndim], [-0.6] * ndim + [0.6] * ndim
        generator = getattr(utils, f"Point2VoxelCPU{ndim}d")(
            vsize_xyz=sizes,
            coors_range_xyz=bounds,
            num_point_features=5,
            max_num_voxels=40,
            max_num_points_per_voxel=2,
        )
        parts = generator.point_to_voxel(tv.from_numpy(checkpoint["points"].numpy()))
        voxels, cells, counts = (torch.from_numpy(each.numpy()) for each in parts)
        indices = nn.functional.pad(cells, (1, 0))
        y = net(spconv.SparseConvTensor(voxels.sum(1), indices, generator.grid_size, 1))
        rows = sorted(range(len(y.indices)), key=y.indices.tolist().__getitem__)
        outputs = y.indices[rows], y.features[rows], torch.tensor(y.spatial_shape)
        found |= {f"{ndim}d.{n}": x for n, x in enumerate((voxels, cells, counts, *outputs))}
    return found


@pytest.fixture
def installed(monkeypatch):
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path])
    with mock.patch.dict(os.environ):
        braze.sparse.install()
        yield
    for name in [name for name in sys.modules if name.split(".")[0] in ("spconv", "cumm")]:
        del sys.modules[name]


def test_a_checkpoint_gives_the_recorded_results(installed):
    recorded = load_file(RECORDING)
    expected = {name: recorded.pop(name) for name in list(recorded) if name[1:3] == "d."}
    torch.testing.assert_close(results(recorded), expected)


def test_what_libraries_import(installed):
    import spconv
    import spconv.pytorch as layers
    from spconv.pytorch import SparseModule, SubMConv3d

    assert float(spconv.__version__[2:]) >= 2.2  # As OpenPCDet reads it.
    assert spconv.constants.SPCONV_USE_DIRECT_TABLE
    assert layers.SubMConv3d is braze.sparse.spconv.pytorch.SubMConv3d
    layer = SubMConv3d(1, 1, 3, algo=layers.ConvAlgo.MaskImplicitGemm)
    assert isinstance(layer, layers.conv.SparseConvolution)
    assert isinstance(layer, SparseModule)
    assert layers.modules.is_spconv_module(layer)
    assert not layers.modules.is_spconv_module(nn.ReLU())
    with pytest.raises(ImportError):  # OpenPCDet would take it for spconv 1.
        from spconv.utils import VoxelGenerator  # noqa: F401


if __name__ == "__main__":
    torch.set_num_threads(1)  # With two, spconv's CPU build gives wrong rows.
    torch.manual_seed(0)
    saved = networks(importlib.import_module("spconv.pytorch")).state_dict()
    saved["points"] = (torch.randn(150, 5) * 7).round() / 20  # Many lie on a cell's edge.
    save_file(saved | results(saved), RECORDING)
