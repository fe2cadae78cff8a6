"""TRELLIS.2's own source on Braze. TRELLIS2_SOURCE names a checkout, for its real models.

Their oracle is the same checkout with its own sparse package, in float32, where `F.conv3d` on a
dense grid stands in for FlexGEMM and a masked softmax for flash-attn.
"""

import importlib
import importlib.util
import inspect
import json
import os
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import braze.sparse
import braze.sparse.trellis2 as sp
from braze.errors import BrazeError
from braze.sparse import dense

SOURCE = os.environ.get("TRELLIS2_SOURCE")
needs_checkout = pytest.mark.skipif(not SOURCE, reason="TRELLIS2_SOURCE is not set")
depths = pytest.mark.parametrize("depth", [1, pytest.param(None, marks=pytest.mark.slow)])
ERRORS = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}
AUTOENCODER = """
from torch import nn
from o_voxel.convert import flexible_dual_grid_to_mesh
from ...modules import sparse as sp
from ...modules.sparse.basic import VarLenTensor
from ...modules.sparse.linear import SparseLinear
from ...modules.sparse.transformer import ModulatedSparseTransformerCrossBlock as Block

def layer():
    return nn.Linear(2, 2)
"""


@pytest.fixture(autouse=True)
def _installed(monkeypatch):
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setenv("BRAZE_DEVICE", "cpu")
    monkeypatch.setenv("ATTN_BACKEND", "sdpa")
    braze.sparse.install()
    with torch.no_grad():
        yield
    for name in list(sys.modules):
        if name.partition(".")[0] in ("trellis2", "upstream"):
            del sys.modules[name]


@pytest.mark.skipif(importlib.util.find_spec("o_voxel") is not None, reason="o_voxel is installed")
def test_imports_and_absent_packages(tmp_path, monkeypatch):
    root = tmp_path / "trellis2"
    for folder in ("modules", "models/sc_vaes"):
        (root / folder).mkdir(parents=True)
    (root / "__init__.py").write_text("")
    (root / "models/sc_vaes/sparse_unet_vae.py").write_text(AUTOENCODER)
    monkeypatch.syspath_prepend(tmp_path)
    vae = importlib.import_module("trellis2.models.sc_vaes.sparse_unet_vae")
    assert (vae.sp, vae.VarLenTensor, vae.SparseLinear) == (sp, sp.VarLenTensor, sp.SparseLinear)
    assert vae.Block is sp.transformer.ModulatedSparseTransformerCrossBlock
    assert type(vae.layer()) is dense.Linear
    with pytest.raises(BrazeError, match=r"flexible_dual_grid_to_mesh needs o_voxel.*CUDA"):
        vae.flexible_dual_grid_to_mesh()
    assert torch.nn.Linear is not dense.Linear
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("o_voxel")


def dense_conv(feats, coords, shape, weight, bias, _cache, dilation):
    places = coords.unbind(1)
    grid = feats.new_zeros(shape[0], *shape[2:], feats.shape[1]).index_put(places, feats)
    weight, bias = weight.float().movedim(-1, 1), bias.float()
    out = F.conv3d(grid.movedim(-1, 1), weight, bias, 1, "same", dilation)
    return out.movedim(1, -1)[places], None


def masked_attention(q, k, v, query_starts, key_starts, *_longest):
    queries, keys = (torch.repeat_interleave(each.diff()) for each in (query_starts, key_starts))
    scores = torch.einsum("qhd,khd->hqk", q, k) * q.shape[-1] ** -0.5
    weights = scores.masked_fill(queries[:, None] != keys, -torch.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, v)


@contextmanager
def upstream():
    """The checkout under another name, which `install` leaves alone."""
    kernels = mock.Mock(
        sparse_submanifold_conv3d=dense_conv,
        flash_attn_varlen_func=masked_attention,
        flash_attn_varlen_qkvpacked_func=lambda qkv, cu_seqlens, max_seqlen: masked_attention(
            *qkv.unbind(1), cu_seqlens, cu_seqlens
        ),
    )
    names = "flash_attn flex_gemm flex_gemm.ops.spconv flex_gemm.ops.grid_sample cumesh"
    with pytest.MonkeyPatch.context() as patch:
        for name in (*names.split(), "o_voxel.convert"):
            patch.setitem(sys.modules, name, kernels)
        if "upstream" not in sys.modules:
            path = Path(SOURCE, "trellis2/__init__.py")
            spec = importlib.util.spec_from_file_location("upstream", path)
            sys.modules["upstream"] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules["upstream"])
        yield sys.modules["upstream"]


@pytest.fixture
def trellis2(monkeypatch):
    linear = F.linear

    def linear_in_float32(x, weight, bias):
        assert x.dtype == torch.float32, "a half-precision product was left to PyTorch"
        return linear(x, weight.float(), bias.float())

    monkeypatch.setattr(F, "linear", linear_in_float32)
    monkeypatch.syspath_prepend(SOURCE)
    return importlib.import_module("trellis2")


def pair(trellis2, config, part, depth, dtype):
    """A released model on Braze in `dtype`, and its oracle, which share random weights."""
    model = json.loads(Path(SOURCE, "configs", config).read_text())["models"][part]
    name, args = model["name"], model["args"]
    if "use_fp16" in args:
        args["num_blocks"] = [min(count, depth or count) for count in args["num_blocks"]]
        ours, theirs = {"use_fp16": dtype == torch.float16}, {"use_fp16": False}
    else:
        args["num_blocks"] = depth or args["num_blocks"]
        ours, theirs = {"dtype": str(dtype).removeprefix("torch.")}, {}
    unchanged = dict.fromkeys(("kaiming_uniform_", "xavier_uniform_", "normal_"), mock.DEFAULT)
    with mock.patch.multiple(torch.nn.init, **unchanged):  # It is slow, and is replaced below.
        net = getattr(trellis2.models, name)(**args | ours).eval()
        with upstream() as package:
            oracle = getattr(package.models, name)(**args | theirs).eval()
    torch.manual_seed(0)
    for key, value in net.named_parameters():  # Layers that start at zero would hide faults.
        is_gain = key.endswith("gamma") or (value.ndim == 1 and key.endswith("weight"))
        bound = 0.5 if is_gain or value.ndim == 1 else (3 / value[0].numel()) ** 0.5
        value.uniform_(is_gain - bound, is_gain + bound)
    oracle.load_state_dict(net.state_dict(), strict=True, assign=True)  # Widened as they are used.
    return net, oracle


def compare(run, trellis2, pairs, dtype):
    """`run(package, sparse, *models)` gives sparse tensors."""
    ours, oracles = zip(*pairs, strict=True)
    actual = run(trellis2, sp, *ours)
    with upstream() as package:
        expected = run(package, importlib.import_module("upstream.modules.sparse"), *oracles)
    for mine, theirs in zip(actual, expected, strict=True):
        assert type(mine) is sp.SparseTensor
        assert not isinstance(theirs, sp.SparseTensor)
        assert torch.equal(mine.coords, theirs.coords)
        error = (mine.feats - theirs.feats).norm() / theirs.feats.norm()
        print(f"{list(mine.feats.shape)} in {dtype}: relative error {error:.1e}")
        assert error < ERRORS[dtype]


@needs_checkout
@depths
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_flow_model_and_sampler(trellis2, scatter, depth, dtype):
    pytest.importorskip("easydict")
    config = "gen/slat_flow_imgshape2tex_dit_1_3B_512_bf16.json"
    models = pair(trellis2, config, "denoiser", depth, dtype)
    x, shape = scatter([21, 9], 2, 32, side=32).unbind(1)
    image, ragged = torch.randn(2, 7, 1024), [torch.randn(5, 1024), torch.randn(2, 1024)]

    def run(package, sparse, flow):
        noise, condition = (sparse.SparseTensor(each.feats, x.coords) for each in (x, shape))
        sampler = package.pipelines.samplers.FlowEulerCfgSampler(1e-5)
        options = {"steps": 1, "guidance_strength": 1.5, "guidance_rescale": 0.5, "verbose": False}
        sample = sampler.sample(flow, noise, image, -image, concat_cond=condition, **options)
        return flow(noise, torch.tensor([900.0, 30.0]), ragged, condition), sample.samples

    compare(run, trellis2, [models], dtype)


@needs_checkout
@depths
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("kind", ["shape", "tex"])
def test_autoencoder(trellis2, scatter, kind, depth, dtype):
    config = f"scvae/{kind}_vae_next_dc_f16c32_fp16.json"
    models = [pair(trellis2, config, part, depth, dtype) for part in ("encoder", "decoder")]
    x = scatter([400, 60], 6, side=10)
    coords = x.coords + torch.tensor([0, 11, 9, 2], dtype=torch.int32)  # Over four latent voxels.

    def run(package, sparse, encoder, decoder):
        voxels = sparse.SparseTensor(x.feats, coords)
        if kind == "tex":
            latent = encoder(voxels)
            results = [latent, decoder(latent)]
            masks, up = [], sparse.SparseUpsample(2)
            latent.clear_spatial_cache()
            for level in range(4):
                parents = up(masks[-1], masks[-1].replace(masks[-1].feats > 0)) if masks else latent
                draws = torch.Generator().manual_seed(level)
                masks.append(parents.replace(torch.randn(len(parents.feats), 8, generator=draws)))
            return *results, decoder(latent, guide_subs=masks)
        latent = encoder(voxels.replace(x.feats[:, :3]), voxels.replace(x.feats[:, 3:] > 0))
        network = package.models.SparseUnetVaeDecoder.forward  # All but the mesh extraction.
        decoded, logits = network(decoder, latent, return_subs=True)
        if sparse is sp and not importlib.util.find_spec("o_voxel"):
            with pytest.raises(BrazeError, match="needs o_voxel"):
                decoder(latent)
        if dtype != torch.float32:  # A logit near 0 may round the other way, to other voxels.
            return latent, decoded, *logits
        latent.clear_spatial_cache()
        return latent, decoded, *logits, network(decoder, latent)

    compare(run, trellis2, models, dtype)


@needs_checkout
def test_signatures():
    def parameters(function):
        found = inspect.signature(function).parameters.values()
        return [(each.name, each.default) for each in found]

    with upstream():
        theirs = importlib.import_module("upstream.modules.sparse")
        layers = [name for name in sp.__all__ if name.startswith("Sparse") and "Norm" not in name]
        for ours, home, names in (
            (sp, theirs, set(layers) - {"SparseTensor", "SparseLinear", "SparseInverseConv3d"}),
            (sp.transformer, theirs.transformer, sp.transformer.__all__),
        ):
            for name in names:
                mine, other = getattr(ours, name), getattr(home, name)
                assert parameters(mine) == parameters(other)
                assert parameters(mine.forward) == parameters(other.forward)
        for name in ("VarLenTensor", "SparseTensor"):
            public = {each for each in dir(getattr(theirs, name)) if not each.startswith("_")}
            assert public - {"SparseTensorData"} <= set(dir(getattr(sp, name)))


@needs_checkout
@pytest.mark.parametrize("mode", ["windowed", "double_windowed"])
def test_layers_that_no_released_model_uses(trellis2, scatter, mode):
    x, arguments = scatter([90, 30], 64), (64, 4, 1.0, mode, 2, (1, 0, 1), False, True, (0.5, 9))
    block = sp.transformer.SparseTransformerBlock(*arguments)
    with upstream():
        blocks = importlib.import_module("upstream.modules.sparse.transformer")
        oracle = blocks.SparseTransformerBlock(*arguments)
    oracle.load_state_dict(block.state_dict())

    def run(_package, sparse, net):
        coarse = net(sparse.SparseDownsample(2, "max")(sparse.SparseTensor(x.feats, x.coords)))
        target = coarse.replace(coarse.get_spatial_cache("subdivision").float())
        return coarse, target, sparse.SparseUpsample(2)(coarse), sparse.SparseDownsample(3)(coarse)

    compare(run, trellis2, [(block, oracle)], torch.float32)


@needs_checkout
@pytest.mark.skipif(importlib.util.find_spec("cumesh") is not None, reason="cumesh is installed")
def test_meshes_and_renderers_name_what_they_need(trellis2):
    pytest.importorskip("easydict")
    mesh = trellis2.representations.Mesh(torch.eye(3), torch.tensor([[0, 1, 2]]))
    with pytest.raises(BrazeError, match="needs cumesh"):
        mesh.fill_holes()
    render_utils = importlib.import_module("trellis2.utils.render_utils")
    for call in (
        trellis2.renderers.MeshRenderer,
        trellis2.renderers.PbrMeshRenderer,
        lambda: render_utils.render_snapshot(mesh),
    ):
        with pytest.raises(BrazeError, match="rendering, which need CUDA"):
            call()
