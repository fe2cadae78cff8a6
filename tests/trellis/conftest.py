"""A small pipeline with random weights, on a stand-in for TRELLIS.

Where `TRELLIS_SOURCE` names a clone of TRELLIS, the same tests run on that too.
"""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from PIL import Image, ImageDraw

from benchmarks.trellis_weights import released_configs, write_pipeline
from braze import settings
from braze.trellis.checkout import import_trellis

STAND_IN = Path(__file__).parent / "checkout"
CLONE = os.environ.get("TRELLIS_SOURCE")
FLOW = {"model_channels": 64, "cond_channels": 64, "num_blocks": 2, "num_heads": 2}
DECODER = {"resolution": 16, "model_channels": 256, "num_blocks": 1, "num_heads": 4}
SHRUNKEN = {
    "sparse_structure_flow_model": ("SparseStructureFlowModel", FLOW | {"resolution": 8}),
    "sparse_structure_decoder": ("SparseStructureDecoder", {"channels": [8, 8]}),
    "slat_flow_model": ("SLatFlowModel", FLOW | {"resolution": 16, "io_block_channels": [32]}),
    "slat_decoder_gs": ("SLatGaussianDecoder", DECODER),
    "slat_decoder_mesh": ("SLatMeshDecoder", DECODER),
}


@pytest.fixture(scope="module", params=["stand-in", "clone"] if CLONE else ["stand-in"])
def checkout(request):
    return STAND_IN if request.param == "stand-in" else Path(CLONE).absolute()


@pytest.fixture(scope="module")
def trellis(checkout):
    with (
        mock.patch.object(sys, "meta_path", list(sys.meta_path)),
        mock.patch.dict(os.environ),
        settings.override(device="cpu"),
    ):
        yield import_trellis(checkout)
    for name in [name for name in sys.modules if name.partition(".")[0] == "trellis"]:
        del sys.modules[name]


@pytest.fixture(scope="module")
def configs(checkout):
    if checkout == STAND_IN:
        return {key: {"name": name, "args": args} for key, (name, args) in SHRUNKEN.items()}
    released = released_configs(checkout)
    for key, config in released.items():
        config["args"] |= SHRUNKEN.get(key, (None, DECODER))[1]
    return released


@pytest.fixture(scope="session")
def dinov2(tmp_path_factory):
    """Transformers' model, and the folder that it is saved in."""
    from transformers import Dinov2WithRegistersConfig, Dinov2WithRegistersModel

    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    model = Dinov2WithRegistersModel(
        Dinov2WithRegistersConfig(**sizes, image_size=518, patch_size=37)
    )
    for parameter in model.requires_grad_(False).parameters():
        parameter.add_(torch.randn_like(parameter), alpha=0.5 * parameter[0].numel() ** -0.5)
    folder = tmp_path_factory.mktemp("dinov2")
    model.save_pretrained(folder)
    return model.eval(), folder


@pytest.fixture(scope="module")
def model(trellis, configs, dinov2, tmp_path_factory):
    """A folder whose pipeline makes a sphere of radius 0.3, in two steps."""
    folder = tmp_path_factory.mktemp("pipeline")
    write_pipeline(trellis.models, configs, str(dinov2[1]), folder, radius=0.3)
    config = json.loads((folder / "pipeline.json").read_text())
    for sampler in ("sparse_structure_sampler", "slat_sampler"):
        config["args"][sampler]["params"]["steps"] = 2
    (folder / "pipeline.json").write_text(json.dumps(config))
    return folder


@pytest.fixture
def image(tmp_path):
    picture = Image.new("RGBA", (60, 40))
    ImageDraw.Draw(picture).ellipse((10, 5, 40, 35), "orange")
    picture.save(tmp_path / "ball.png")
    return tmp_path / "ball.png"
