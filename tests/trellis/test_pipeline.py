"""TRELLIS's models and pipeline after `install()`, and `braze trellis`."""

import copy
import importlib
import json
import os
import runpy
import shutil
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import trimesh
from PIL import Image
from torch import nn

import braze.sparse as sp
from benchmarks.trellis import in_pytorch
from benchmarks.trellis_weights import distances_to_sphere, random_model
from braze import ops
from braze.cli import main
from braze.errors import ArgumentError, BrazeWarning, DeviceError, MissingFileError, StateError
from braze.sparse import trellis2
from braze.trellis import accelerate, generate, to_glb
from braze.trellis.checkout import load_pipeline
from braze.trellis.encoder import ImageEncoder, normalize_pixels
from braze.trellis.surface import SurfaceExtractor
from braze.trellis.transformer import FlowTransformer


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def braze_trellis(checkout, model, monkeypatch, tmp_path):
    def run(*arguments):
        """The error message, or 0."""
        given = "--checkout", checkout, "--model", model, "--texture-size=128", *arguments
        monkeypatch.setattr(sys, "argv", ["braze", "trellis", *map(str, given)])
        with pytest.raises(SystemExit) as exit, mock.patch("warnings.formatwarning"):
            main()
        return exit.value.code

    monkeypatch.chdir(tmp_path)
    return run


def shell(side, thickness):
    return (distances_to_sphere(side, 0.3).abs() < thickness / side)[None].nonzero()


def features(x):
    return getattr(x, "feats", x)


@pytest.mark.parametrize("name", ["sparse_structure_flow_model", "slat_flow_model"])
def test_flow_models_agree_with_pytorch(trellis, configs, name):
    model = random_model(trellis.models, configs[name])
    theirs = in_pytorch(trellis, model)
    exact, quick, default = (accelerate(copy.deepcopy(model), x) for x in ("none", "int8", None))
    coords = shell(16, 1)
    x = torch.randn(1, 8, 8, 8, 8)
    if name == "slat_flow_model":
        x = sp.SparseTensor(torch.randn(len(coords), 8), coords)
    condition = torch.randn(1, 37, 64)
    # The condition changes in place, since what is kept of it must follow its values.
    for change in (torch.clone, torch.Tensor.neg_, torch.Tensor.zero_, lambda c: c.add_(1)):
        change(condition)
        inputs = x, torch.rand(1) * 1000, condition
        expected, rounded = features(theirs(*inputs)), features(quick(*inputs))
        torch.testing.assert_close(features(exact(*inputs)), expected, atol=2e-4, rtol=1e-3)
        assert F.cosine_similarity(rounded.flatten(), expected.flatten(), dim=0) > 0.999
        assert not torch.allclose(rounded, expected, atol=2e-4, rtol=1e-3)
        assert (features(default(*inputs)) - expected).norm() < (rounded - expected).norm() / 2


def test_an_accelerated_model_is_not_saved_loaded_or_quantised_in_part(trellis, configs):
    model = random_model(trellis.models, configs["sparse_structure_flow_model"])
    weights = model.state_dict()
    accelerate(accelerate(model, "int8"), "int8")
    with pytest.raises(StateError, match="cannot be saved"):
        model.state_dict()
    with pytest.raises(StateError, match="or loaded into"):
        model.load_state_dict(weights, strict=False)
    with pytest.raises(StateError, match="already accelerated with quantization int8"):
        accelerate(model, "none")


def test_blocks_of_another_kind_keep_their_results(monkeypatch):
    monkeypatch.setattr("braze.errors._warned", set())
    kind, model = trellis2.transformer.ModulatedSparseTransformerCrossBlock, nn.Module()
    model.blocks = nn.ModuleList([kind(64, 64, 2, share_mod=True)])
    x = trellis2.SparseTensor(torch.randn(21, 64), torch.ones(1, 21, 1, 1).nonzero())
    inputs = x, torch.randn(1, 384), torch.randn(1, 5, 64)
    expected = model.blocks[0](*inputs).feats
    with pytest.warns(BrazeWarning, match="not quantised or fused"):
        accelerate(model, "none")
    torch.testing.assert_close(model.blocks[0](*inputs).feats, expected)


def test_each_item_has_its_own_modulation_and_condition(trellis):
    kind = trellis.modules.transformer.ModulatedTransformerCrossBlock
    block = kind(64, 64, 2, qk_rms_norm=False, qk_rms_norm_cross=True, share_mod=True)
    x, mod, context = torch.randn(3, 21, 64), torch.randn(3, 384), torch.randn(3, 5, 64)
    context[1] = 0
    ours, expected = FlowTransformer([block], "none"), block(x, mod, context)
    coords = torch.ones(3, 21, 1, 1).nonzero()
    torch.testing.assert_close(ours(x, mod, context), expected, atol=1e-4, rtol=1e-4)
    result = ours(sp.SparseTensor(x.flatten(0, 1), coords), mod, context)
    torch.testing.assert_close(result.feats, expected.flatten(0, 1), atol=1e-4, rtol=1e-4)


def test_conditions_are_read_once_and_a_blank_one_needs_no_attention(trellis):
    block = trellis.modules.transformer.ModulatedTransformerCrossBlock(64, 64, 2, qk_rms_norm=True)
    ours, image = FlowTransformer([block], "none"), torch.randn(1, 5, 64)
    with (
        mock.patch.object(ops, "linear", wraps=ops.linear) as linear,
        mock.patch.object(ops, "varlen_attention", wraps=ops.varlen_attention) as attention,
    ):
        for context in (image, 0 * image) * 3:
            ours(torch.randn(1, 21, 64), torch.randn(1, 64), context.clone())
    assert sum(len(call.args[0]) == 5 for call in linear.call_args_list) == 1
    assert attention.call_count == 3 * (2 + 1)


def test_dense_convolutions_agree_with_pytorch():
    layers = nn.Conv3d(8, 8, 3, padding=1), nn.Conv3d(8, 8, 3, padding=2), nn.Conv3d(8, 8, 2, 2)
    net, x = nn.Sequential(*layers), torch.randn(2, 8, 3, 5, 4)
    expected = net(x)
    torch.testing.assert_close(accelerate(net)(x), expected)
    assert [type(layer) is nn.Conv3d for layer in net] == [False, True, True]


def test_encoder_agrees_with_transformers(dinov2):
    theirs, folder = dinov2
    ours, images = ImageEncoder(str(folder)), normalize_pixels(torch.rand(2, 3, 518, 518))
    tokens = theirs.layernorm(ours(images)["x_prenorm"])
    torch.testing.assert_close(tokens, theirs(images).last_hidden_state, atol=2e-4, rtol=1e-3)
    with pytest.raises(ArgumentError, match=r"must be \[3, 518, 518\]"):
        ours(images[..., :500])


@pytest.mark.parametrize("bias", [0, 9], ids=["noise", "empty"])
def test_the_mesh_is_the_one_from_the_whole_grid(trellis, bias):
    module = importlib.import_module("trellis.representations.mesh.cube2mesh")
    dense = module.SparseFeatures2Mesh(res=12)
    torch.manual_seed(0)
    coords = (torch.rand(1, 12, 12, 12) < 0.3).nonzero()
    feats = torch.randn(len(coords), 101) + bias
    ours = SurfaceExtractor(dense)(sp.SparseTensor(feats, coords))
    theirs = dense(sp.SparseTensor(feats.clone(), coords))
    assert (len(theirs.faces) > 1000) == (not bias)
    for name in ("vertices", "faces", "vertex_attrs"):
        torch.testing.assert_close(getattr(ours, name), getattr(theirs, name))
    with pytest.raises(StateError, match="for inference"):
        SurfaceExtractor(dense)(sp.SparseTensor(feats, coords), training=True)


def test_the_calls_of_trellis_s_example_match_the_command(trellis, model, image, braze_trellis):
    render_utils = importlib.import_module("trellis.utils.render_utils")
    postprocessing_utils = importlib.import_module("trellis.utils.postprocessing_utils")
    pipeline = trellis.pipelines.TrellisImageTo3DPipeline.from_pretrained(str(model))
    pipeline.cuda()
    with Image.open(image) as picture:
        outputs = pipeline.run(picture, seed=1)
    [gaussians], [mesh] = outputs["gaussian"], outputs["mesh"]
    with pytest.raises(DeviceError, match=r"render_video needs CUDA.*braze\.trellis\.to_glb"):
        render_utils.render_video(gaussians)
    with pytest.raises(DeviceError, match=r"to_glb needs CUDA.*braze\.trellis\.to_glb"):
        postprocessing_utils.to_glb(gaussians, mesh)
    gaussians.save_ply("theirs.ply")

    assert braze_trellis(image, "-o", "ball.glb", "-o", "ball.PLY", "--seed=1") == 0
    folder = image.parent
    assert (folder / "ball.PLY").read_bytes() == (folder / "theirs.ply").read_bytes()
    assert (folder / "ball.glb").read_bytes() == to_glb(mesh, texture_size=128).export(None, "glb")
    written = trimesh.load_mesh("ball.glb")
    radii = np.linalg.norm(written.vertices, axis=1)
    assert 0.3 < radii.min() < radii.max() < 0.45  # The shell's inner wall is gone.
    assert (np.einsum("nx,nx->n", written.face_normals, written.triangles_center) > 0).mean() > 0.9
    with Image.open("ball.preview.png") as preview:
        assert np.asarray(preview).std() > 20
    if validator := os.environ.get("GLTF_VALIDATOR"):
        subprocess.run([validator, "ball.glb"], check=True)


def test_seed_steps_and_quantization_each_change_the_result(image, braze_trellis, tmp_path):
    results = set()
    for option in ("--seed=42", "--seed=2", "--steps=1", "--quantization=int8"):
        assert braze_trellis(image, "-o", "a.ply", option) == 0
        results.add((tmp_path / "a.ply").read_bytes())
    assert len(results) == 4
    assert {path.name for path in tmp_path.iterdir()} == {"ball.png", "a.ply"}


def test_trellis_s_example_runs_unedited(trellis, checkout, model, monkeypatch):
    if not (checkout / "example.py").exists():
        pytest.skip("only a clone has the example")
    pytest.importorskip("imageio")
    monkeypatch.chdir(checkout)
    with (
        mock.patch("huggingface_hub.hf_hub_download", lambda _, name: str(model / name)),
        pytest.raises(DeviceError, match="render_video needs CUDA"),
    ):
        runpy.run_path("example.py")


def test_nothing_changes_outside_trellis(trellis, checkout):
    importlib.import_module("trellis.utils.postprocessing_utils")
    assert not {"kaolin", "nvdiffrast", "open3d", "pymeshfix", "utils3d"} & sys.modules.keys()
    with pytest.raises(ModuleNotFoundError):
        import kaolin  # noqa: F401
    if not torch.cuda.is_available():
        with pytest.raises((AssertionError, RuntimeError), match=r"CUDA|NVIDIA"):
            torch.ones(1).cuda()
    with pytest.raises(StateError, match=r"needs open3d.*pip install open3d"):
        trellis.pipelines.trellis_image_to_3d.__builtins__["__import__"]("open3d").io.read("x")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.png", "-o", "a.glb"], "no image at absent.png"),
        (["ball.png", "-o", "a.obj"], "must end in .glb"),
        (["ball.png", "-o", "a.glb", "-o", "b.glb"], "give one .glb"),
        (["ball.png", "-o", "absent/a.ply"], "cannot be written: No such file"),
        (["ball.png", "-o", "folder.glb"], "is not a file"),
        (["ball.preview.png", "-o", "ball.glb"], "would replace the image"),
        (["ball.png", "-o", "a.glb", "--simplify=1"], "simplify is 1.0"),
        (["ball.png", "-o", "a.glb", "--texture-size=0"], "texture size is 0"),
        (["ball.png", "-o", "a.glb", "--quantization=int9"], "int9"),
        (["ball.png", "-o", "a.glb", "--checkout=."], ". is not TRELLIS"),
        (["ball.png", "-o", "a.glb", "--checkout=shallow"], "git submodule update --init"),
        (["ball.png", "-o", "a.glb", "--model=."], "not a folder with pipeline.json"),
    ],
)
def test_bad_arguments_are_refused_before_any_model_runs(
    image, braze_trellis, tmp_path, arguments, message
):
    shutil.copy(image, "ball.preview.png")
    (tmp_path / "folder.glb").mkdir()
    (tmp_path / "shallow/trellis/pipelines").mkdir(parents=True)
    (tmp_path / "shallow/trellis/pipelines/trellis_image_to_3d.py").touch()
    before = set(tmp_path.iterdir())
    with mock.patch.object(generate, "_sample", side_effect=AssertionError):
        assert message in braze_trellis(*arguments)
    assert set(tmp_path.iterdir()) == before


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("ckpts/slat_flow_model.safetensors", "cut", "slat_flow_model cannot be loaded"),
        ("pipeline.json", "{", "pipeline.json cannot be read"),
        ("pipeline.json", "{}", "is not valid: KeyError"),
        ("pipeline.json", json.dumps({"name": "TrellisTextTo3DPipeline"}), "is a TrellisTextTo3D"),
    ],
)
def test_a_damaged_model_is_named(model, image, braze_trellis, tmp_path, file, content, message):
    damaged = shutil.copytree(model, tmp_path / "damaged")
    (damaged / file).write_text(content)
    assert message in braze_trellis(image, "-o", "a.glb", "--model", damaged)


def test_a_pipeline_may_borrow_checkpoints_from_the_hub(trellis, model, tmp_path):
    def download(repository, name):
        assert repository == "owner/base"
        return str(model / name)

    config = (model / "pipeline.json").read_text().replace("ckpts/", "owner/base/ckpts/")
    (tmp_path / "pipeline.json").write_text(config)
    with mock.patch("huggingface_hub.hf_hub_download", download):
        pipeline = load_pipeline(trellis, str(tmp_path), ["slat_flow_model"])
        assert pipeline.models.keys() == {"slat_flow_model", "image_cond_model"}
        with pytest.raises(MissingFileError, match="no folder owner/absent"):
            load_pipeline(trellis, "owner/absent", [])


def test_a_shape_too_large_for_memory_is_refused(image, braze_trellis):
    with mock.patch.object(generate, "free_bytes", return_value=1000):
        assert "GB are free" in braze_trellis(image, "-o", "a.glb", "--steps=1")
