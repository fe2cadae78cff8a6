"""Whole networks: empty input, training, precision, threads, and the settings."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import braze.nn
import braze.sparse as sp
from braze import settings
from braze.backends.cpu import target, team
from braze.backends.cpu.kernels.attention import schedule
from braze.backends.cpu.kernels.sparse import attention, conv
from braze.conformance import Case, run_case
from braze.conformance import sparse as trials
from braze.errors import ArgumentTypeError
from braze.runtime.graph import profile
from braze.sparse import transformer

WIDTH = 16


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        block = transformer.SparseTransformerBlock
        self.first = nn.Sequential(
            sp.SparseConv3d(WIDTH, WIDTH, 3),
            sp.SparseGroupNorm32(4, WIDTH),
            sp.SparseSiLU(),
            block(WIDTH, 2, 2, "windowed", 4, shift_window=2, use_rope=True),
            block(WIDTH, 2, 2, "serialized", 300, serialize_mode=sp.SerializeMode.HILBERT),
            sp.SparseDownsample(2),
        )
        self.middle = transformer.ModulatedSparseTransformerCrossBlock(
            WIDTH, WIDTH, 2, 2, qk_rms_norm=True, qk_rms_norm_cross=True
        )
        self.last = nn.Sequential(
            sp.SparseConv3d(WIDTH, WIDTH, 3, 2, padding=1, indice_key="a"),
            sp.SparseLayerNorm32(WIDTH),
            sp.SparseInverseConv3d(WIDTH, WIDTH, 3, 2, indice_key="a"),
            sp.SparseUpsample(2),
            sp.SparseSubdivide(),
            sp.SparseConv3d(WIDTH, WIDTH, 1),
            sp.SparseGELU(),
        )
        self.register_buffer("context", torch.randn(3, 5, WIDTH))

    def forward(self, x):
        context = self.context[: x.shape[0]].to(x.dtype)
        return self.last(self.middle(self.first(x), context[:, 0], context))


@pytest.fixture
def net():
    torch.manual_seed(0)
    return Everything()


@pytest.mark.parametrize("items", [0, 2])
def test_zero_voxels(backend, net, items):
    x = sp.SparseTensor(torch.ones(0, WIDTH), torch.ones(0, 4, dtype=torch.int32), (items, WIDTH))
    y = net(x)
    assert (y.shape, y.feats.shape) == ((items, WIDTH), (0, WIDTH))
    with torch.enable_grad():
        net(x).feats.sum().backward()
    assert not net.first[0].conv.weight.grad.any()


def test_empty_items_change_nothing(backend, net, scatter):
    x = scatter([0, 90, 0], WIDTH)
    together = net(x)
    net.context = net.context[1:]
    assert together.layout == [slice(0, 0), slice(0, 720), slice(720, 720)]
    torch.testing.assert_close(together.feats, net(x[1]).feats)


@torch.no_grad()
def test_results_do_not_depend_on_threads(net, scatter, monkeypatch):
    results, threads = [], torch.get_num_threads()
    try:
        for count in (1, 1, 2, 3, 7):
            # The setting is capped at the cores, and larger teams divide the work otherwise.
            monkeypatch.setattr(team, "team_size", lambda _, count=count: count)
            for module in (conv, attention, schedule):
                monkeypatch.setattr(module, "compute_units", lambda count=count: count)
            torch.set_num_threads(count)
            results.append(net(scatter([2999, 0, 700], WIDTH, side=19)).feats)
    finally:
        torch.set_num_threads(threads)
    assert all(torch.equal(results[0], each) for each in results)


@pytest.mark.parametrize("name", ["generic", "avx512", "neon"])
def test_other_tile_shapes(monkeypatch, name):
    emulated = target.TARGETS[name].emulated()
    monkeypatch.setattr(target, "_named", lambda name: emulated)
    windows = {"lengths": ((200, 70), (9, 3), (5, 260)), "size": 19, "value_size": 70}
    for case in (
        Case(trials.sparse_conv, {"voxels": 90, "sites": 700, "depth": 301, "columns": 530}),
        Case(trials.indexed_attention, windows),
        Case(trials.neighbour_map, {"voxels": 3, "sites": 50}),
    ):
        assert run_case(case, "cpu").passed, case


def test_training_after_inference(net, scatter):
    x = scatter([90, 0, 30], WIDTH)
    with torch.inference_mode():
        tuned = net(x).feats
    gradients = []
    for net.middle.use_checkpoint in (False, True):
        y = net(x).feats
        gradients.append(torch.autograd.grad(y.square().sum(), list(net.parameters())))
        torch.testing.assert_close(y, tuned)
    assert all(each.isfinite().all() and each.any() for each in gradients[0])
    torch.testing.assert_close(*gradients)


def test_fp16_torso_with_fp32_norms(backend, net, scatter):
    x = scatter([90, 0, 30], WIDTH)
    expected = net(x).feats
    for module in net.modules():
        if isinstance(module, nn.Linear | sp.SparseConv3d | sp.SparseInverseConv3d):
            for parameter in module.parameters():
                parameter.data = parameter.data.half()
    wide = {name for name, each in net.named_parameters() if each.dtype == torch.float32}
    assert {name.rpartition(".")[0] for name in wide if "norm" not in name} == {"first.1", "last.1"}
    torch.testing.assert_close(net(x.half()).feats, expected.half(), atol=5e-3, rtol=5e-3)


@torch.no_grad()
def test_every_module_is_called(net, scatter):
    silent = set(net.modules())
    for module in silent:
        module.register_forward_hook(lambda module, *_: silent.discard(module))
    net(scatter([30], WIDTH))
    assert not silent


def test_a_plain_tensor_is_refused(net):
    plain = torch.ones(3, WIDTH)
    for call in (
        *net.first,
        *net.last,
        sp.SparseReLU(),
        sp.SparseActivation(nn.Tanh()),
        sp.SparseLinear(WIDTH, 1),
        lambda x: net.middle(x, plain, net.context),
        lambda x: sp.sparse_cat([x, x]),
        lambda x: sp.sparse_unbind(x, 0),
        lambda x: sp.sparse_batch_op(x, x),
    ):
        with pytest.raises(ArgumentTypeError, match=r"must be a SparseTensor.*, not Tensor"):
            call(plain)


def test_group_norm(scatter, agree):
    x, layer = scatter([200, 1, 65], WIDTH), sp.SparseGroupNorm(4, WIDTH)
    nn.init.normal_(layer.weight)

    def oracle():
        items = (x.feats[rows].T[None] for rows in x.layout)
        return torch.cat([F.group_norm(item, 4, *layer.parameters())[0].T for item in items])

    agree(lambda: layer(x).feats, oracle, [x.feats.requires_grad_(), *layer.parameters()])


def test_group_norm_far_from_zero(backend, scatter):
    x = scatter([6000], WIDTH, side=19) + 1000
    expected = F.group_norm(x.feats.double().T[None], 4)[0].T.float()
    torch.testing.assert_close(sp.SparseGroupNorm(4, WIDTH)(x).feats, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("setting", "ours", "theirs", "kernels"),
    [
        ("sparse_conv", "implicit", "gather", {"sparse_conv"}),
        ("sparse_attention", "tiled", "sdpa", {"indexed_attention", "varlen_attention"}),
    ],
)
@torch.no_grad()
def test_settings_switch_kernels(net, scatter, setting, ours, theirs, kernels):
    ran, results = {}, {}
    for choice in ("auto", ours, theirs):
        with settings.override(**{setting: choice}), profile() as ran[choice]:
            results[choice] = net(scatter([90], WIDTH)).feats
    assert ran["auto"].keys() == ran[ours].keys()
    assert ran[ours].keys() - ran[theirs].keys() == kernels
    torch.testing.assert_close(results[ours], results[theirs])


@torch.no_grad()
def test_quantize_reaches_every_linear_layer_of_a_block(scatter):
    x, mod = scatter([30, 11], 64), torch.randn(2, 64)
    block = sp.transformer.ModulatedSparseTransformerBlock(64, 4, mlp_ratio=1)
    exact, keys = (block(x, mod) - x).feats, list(block.state_dict())
    report = braze.nn.quantization_report(braze.nn.quantize(block))
    assert len(report.converted) == 5
    assert not report.skipped
    assert isinstance(block.mlp.mlp[0], sp.SparseLinear)
    assert list(block.state_dict()) == keys
    error = ((block(x, mod) - x).feats - exact).norm() / exact.norm()
    assert 1e-4 < error < 0.03
