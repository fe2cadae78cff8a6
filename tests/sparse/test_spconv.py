"""`spconv.pytorch` against PyTorch's dense operators, with autograd."""

import copy
import math
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

import braze.sparse.spconv.pytorch as spconv
from braze.errors import BrazeError
from braze.sparse.conv_weights import quantize_convolutions
from braze.sparse.spconv import sites
from braze.sparse.spconv.pytorch.functional import sparse_add
from braze.sparse.spconv.pytorch.utils import PointToVoxel, gather_features_by_pc_voxel_id

IN, OUT = 5, 37
seeds = st.integers(0, 2**16)


def cloud(ndim=3, count=60, seed=0, channels=IN, side=6):
    """Three items, the middle one empty, with their rows mixed."""
    torch.manual_seed(seed)
    shape = [side + axis for axis in range(ndim)]
    cells = torch.ones(2, *shape).nonzero()
    indices = cells[torch.randperm(len(cells))[: min(count, len(cells) // 2)]].int()
    indices[:, 0] *= 2
    features = torch.randn(len(indices), channels, requires_grad=True)
    return spconv.SparseConvTensor(features, indices, shape, 3)


def densify(x, features=None):
    features = x.features if features is None else features
    volume = features.new_zeros(x.batch_size, *x.spatial_shape, features.shape[1])
    return volume.index_put(x.indices.unbind(1), features).movedim(-1, 1)


def occupancy(x):
    return densify(x, torch.ones(len(x.indices), 1))


def read(volume, x):
    return volume.movedim(1, -1)[x.indices.unbind(1)]


@st.composite
def windows(draw):
    ndim = draw(st.sampled_from([3, 2, 1]))
    choices = (1, 2, 3), (1, 2, 3), (0, 1, 2), (1, 2)
    return ndim, *(draw(st.tuples(*[st.sampled_from(each)] * ndim)) for each in choices)


@settings(max_examples=20)
@given(windows(), st.booleans(), seeds)
def test_submanifold(agree, window, bias, seed):
    ndim, halves, stride, padding, dilation = window
    size, x = [2 * each - 1 for each in halves], cloud(ndim, seed=seed)
    assume(max(size) > 1)
    layer = getattr(spconv, f"SubMConv{ndim}d")(IN, OUT, size, stride, padding, dilation, bias=bias)

    def oracle():
        weight = layer.weight.movedim(-1, 1)
        conv = getattr(F, f"conv{ndim}d")
        return read(conv(densify(x), weight, layer.bias, 1, "same", dilation), x)

    agree(lambda: layer(x).features, oracle, [x.features, *layer.parameters()])


@settings(max_examples=25)
@given(windows(), seeds)
def test_regular_and_inverse(agree, window, seed):
    ndim, size, *sizes = window
    assume(max(size) > 1)
    x, conv = cloud(ndim, seed=seed), getattr(F, f"conv{ndim}d")
    layer = getattr(spconv, f"SparseConv{ndim}d")(IN, OUT, size, *sizes, indice_key="a")
    y, reached = layer(x), conv(occupancy(x), torch.ones(1, 1, *size), None, *sizes)[:, 0]
    assert y.indices.tolist() == reached.nonzero().tolist()
    assert y.spatial_shape == list(reached.shape[1:])
    agree(
        lambda: layer(x).features,
        lambda: read(conv(densify(x), layer.weight.movedim(-1, 1), layer.bias, *sizes), y),
        [x.features, *layer.parameters()],
    )

    inverse = getattr(spconv, f"SparseInverseConv{ndim}d")(IN, OUT, size, "a")
    y = y.replace_feature(torch.randn(len(y.indices), IN, requires_grad=True))

    def adjoint():
        probe = torch.zeros(len(x.indices), OUT, requires_grad=True)
        forward = read(conv(densify(x, probe), inverse.weight.movedim(-1, 0), None, *sizes), y)
        return torch.autograd.grad(forward, probe, y.features, create_graph=True)[0] + inverse.bias

    assert torch.equal(inverse(y).indices, x.indices)
    assert inverse(y).spatial_shape == x.spatial_shape
    agree(lambda: inverse(y).features, adjoint, [y.features, *inverse.parameters()])


@settings(max_examples=15)
@given(windows(), seeds)
def test_transposed(agree, window, seed):
    ndim, size, stride, padding, _ = window
    assume(max(size) > 1)
    x, conv = cloud(ndim, seed=seed), getattr(F, f"conv_transpose{ndim}d")
    layer = getattr(spconv, f"SparseConvTranspose{ndim}d")(IN, OUT, size, stride, padding)
    y, reached = layer(x), conv(occupancy(x), torch.ones(1, 1, *size), None, stride, padding)[:, 0]
    assert y.indices.tolist() == reached.nonzero().tolist()
    assert y.spatial_shape == list(reached.shape[1:])
    agree(
        lambda: layer(x).features,
        lambda: read(conv(densify(x), layer.weight.movedim(-1, 0), layer.bias, stride, padding), y),
        [x.features, *layer.parameters()],
    )


@pytest.mark.parametrize("ndim", [2, 3])
def test_pools(agree, ndim):
    x, sizes = cloud(ndim), (3, 2, 1)
    largest, mean = (getattr(spconv, f"Sparse{n}Pool{ndim}d")(*sizes) for n in ("Max", "Avg"))
    y, max_pool, avg_pool = largest(x), *(getattr(F, f"{n}_pool{ndim}d") for n in ("max", "avg"))
    shares = avg_pool(occupancy(x), *sizes)
    assert y.indices.tolist() == shares[:, 0].nonzero().tolist()

    def by_item(reduce):
        items = [x.features[x.indices[:, 0] == item] for item in (0, 2)]
        return torch.stack([reduce(items[0], 0), torch.zeros(IN), reduce(items[1], 0)])

    for ours, oracle in (
        (lambda: largest(x).features, lambda: read(max_pool(densify(x), *sizes).relu(), y)),
        (lambda: mean(x).features, lambda: read(avg_pool(densify(x), *sizes), y) / read(shares, y)),
        (lambda: spconv.SparseGlobalAvgPool()(x), lambda: by_item(torch.mean)),
        (lambda: spconv.SparseGlobalMaxPool()(x), lambda: by_item(torch.amax)),
    ):
        agree(ours, oracle, [x.features])


def small_unet():
    torch.manual_seed(0)
    return spconv.SparseSequential(
        spconv.SubMConv3d(IN, IN, 3),
        spconv.SparseConv3d(IN, IN, 2, 2, indice_key="down"),
        spconv.SubMConv3d(IN, IN, 3, indice_key="coarse"),
        nn.Linear(IN, IN),
        spconv.SubMConv3d(IN, IN, 3),
        spconv.SparseInverseConv3d(IN, IN, 2, "down"),
        spconv.SubMConv3d(IN, IN, 3),
    )


def test_far_voxels_are_as_near_ones(backend):
    x, net = cloud(side=7), small_unet()
    shift = torch.tensor([0, 0, 1020, 60_000])
    near = spconv.SparseConvTensor(x.features, x.indices, [10, 10, 10], 3)
    far = spconv.SparseConvTensor(x.features, x.indices + shift, np.array([10, 1030, 60_010]), 3)
    assert torch.equal(net(far).features, net(near).features)


def test_maps_are_made_once_and_outlast_inference_mode():
    x, net = cloud(), small_unet()
    with mock.patch.object(sites, "neighbour_map", wraps=sites.neighbour_map) as made:
        with torch.inference_mode():
            net(x)
        assert made.call_count == 2
        net[0](x).features.sum().backward()
        assert made.call_count == 2


def test_maps_follow_edited_indices(backend):
    layer = spconv.SubMConv3d(IN, IN, 3, indice_key="a")
    y = layer(spconv.SparseConv3d(IN, IN, 2, 2)(cloud()))
    y.indices[:, 1:] *= 2
    y.spatial_shape = [2 * each for each in y.spatial_shape]
    alone = F.linear(y.features, layer.weight[:, 1, 1, 1], layer.bias)
    torch.testing.assert_close(layer(y).features, alone)


def test_repeated_voxels_read_themselves_and_have_right_gradients():
    x = cloud(2, count=9, channels=2, side=3)
    indices, layer = x.indices.repeat(2, 1), spconv.SubMConv2d(2, 2, 3).double()

    def convolve(features, weight):
        x = spconv.SparseConvTensor(features, indices, [3, 4], 3)
        return torch.func.functional_call(layer, {"weight": weight}, x).features

    features = torch.randn(18, 2, dtype=torch.float64, requires_grad=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("braze.ops.dispatch.warn_once", lambda message: None)
        first, second = convolve(features, layer.weight).chunk(2)
        centre = torch.sub(*features.chunk(2)) @ layer.weight[:, 1, 1].T
        torch.testing.assert_close(first - second, centre)
        assert torch.autograd.gradcheck(convolve, (features, layer.weight), fast_mode=True)


def test_training_keeps_only_the_inputs():
    x, layer, saved = cloud(), spconv.SubMConv3d(IN, OUT, 3), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        layer(x)
    floats = sum(each.numel() for each in saved if each.is_floating_point())
    assert floats == x.features.numel() + layer.weight.numel()


@pytest.mark.parametrize("case", ["plain", "no affine", "hooked", "training", "subclass"])
@torch.no_grad()
def test_norm_and_relu_are_fused_where_no_one_can_tell(case):
    class Doubling(spconv.SubMConv3d):
        def forward(self, x):
            return super().forward(x + x)

    x, norm = cloud(), nn.BatchNorm1d(IN, affine=case != "no affine").train(case == "training")
    for each in (*norm.parameters(), norm.running_mean, norm.running_var):
        each.uniform_(0.5, 2)
    if case == "hooked":
        norm.register_forward_hook(lambda module, inputs, result: -result)
    conv = (Doubling if case == "subclass" else spconv.SubMConv3d)(IN, IN, 3)
    expected = norm(conv(x).features).relu().tanh()
    with mock.patch.object(F, "batch_norm", wraps=F.batch_norm) as apart:
        actual = spconv.SparseSequential(conv, norm, nn.ReLU(), nn.Tanh())(x)
    torch.testing.assert_close(actual.features, expected)
    assert apart.call_count == (case not in ("plain", "no affine"))


def test_quantised_weights_follow_the_floats():
    x, layer = cloud(channels=450), spconv.SubMConv3d(450, OUT, 3, bias=False)
    exact = layer(x).features
    quantize_convolutions(layer, "int8")
    assert torch.equal(layer(x).features, exact)  # A gradient is needed.
    with torch.no_grad():
        rounded = layer(x).features
        assert 1e-3 < (rounded - exact).norm() / exact.norm() < 0.02
        assert torch.equal(copy.deepcopy(layer)(x).features, rounded)
        layer.load_state_dict({"weight": -layer.weight})
        torch.testing.assert_close(layer(x).features, -rounded)
        layer.weight.data.neg_()
        assert torch.equal(layer(x).features, rounded)
        quantize_convolutions(layer, None)
        assert torch.equal(layer(x).features, exact)


def test_no_voxels():
    x, net = cloud(count=0), small_unet()
    net.add(spconv.SparseMaxPool3d(2))
    net.add(nn.BatchNorm1d(IN))
    net.add(spconv.ToDense())
    y = net(x)
    assert torch.equal(y, torch.zeros(3, IN, 3, 3, 4))
    y.sum().backward()
    assert not net[0].weight.grad.any()


def test_tensors_and_tables():
    x, other = cloud(), cloud(seed=1)
    assert torch.equal(x.dense(), densify(x))
    assert torch.equal(spconv.SparseConvTensor.from_dense(x.dense(False)).dense(), densify(x))
    assert torch.equal(sparse_add(x, other).dense(), densify(x) + densify(other))
    some = x.select_by_index(torch.arange(9))
    assert torch.equal(sparse_add(some, x).indices, x.indices)
    assert torch.equal(sparse_add(some, x).dense(), densify(x) + densify(some))
    branches = spconv.ConcatTable().add(spconv.Identity()).add(spconv.SparseReLU())
    joined = spconv.SparseSequential(branches, spconv.JoinTable())(x)
    assert torch.equal(joined.features, torch.cat((x.features, x.features.relu()), 1))
    assert torch.equal(spconv.AddTable()(branches(x)).features, (x + x.features.relu()).features)
    layer = spconv.SubMConv3d(IN, IN, 3)
    for mode in (torch.no_grad, torch.enable_grad):
        with mode():
            torch.testing.assert_close(layer(x, x).features, (layer(x) + x).features)


def test_voxel_counts_are_recorded_and_optional_in_checkpoints():
    layer = spconv.SparseConv3d(IN, IN, 2, 2, record_voxel_count=True)
    layer.load_state_dict(spconv.SparseConv3d(IN, IN, 2, 2).state_dict())
    most = max(len(layer(cloud(count=count)).indices) for count in (9, 60, 20))
    assert copy.deepcopy(layer).state_dict()["max_num_voxels_during_training"] == most


def test_points_outside_the_grid_and_means():
    points = torch.tensor([[1.5, 0.5], [math.nan, 0], [0, 1], [2, 0], [1.25, 0], [-1e30, 0]])
    voxelise = PointToVoxel([1, 1], [0, 0, 2, 2], 2, 9, 3)
    voxels, indices, counts, ids = voxelise.generate_voxel_with_id(points, empty_mean=True)
    assert voxels.tolist() == [[[1.5, 0.5], [1.25, 0], [1.375, 0.25]], [[0, 1]] * 3]
    assert (indices.tolist(), counts.tolist()) == ([[0, 1], [1, 0]], [2, 1])
    assert gather_features_by_pc_voxel_id(counts, ids, 7).tolist() == [2, 7, 1, 7, 2, 7]
    assert [len(each) for each in voxelise(points[:0])] == [0, 0, 0]


def test_bad_layers_and_inputs():
    x, layer = cloud(), spconv.SubMConv3d(IN, IN, 3, indice_key="a")
    strided = spconv.SparseConv3d(IN, IN, 2, 2, indice_key="a")
    coarse, inverse = strided(x), spconv.SparseInverseConv3d(IN, IN, 2, "a")
    shuffled = coarse.shadow_copy()
    shuffled.indices = coarse.indices.flip(0)

    def within(shape, batch_size=3):
        return layer(spconv.SparseConvTensor(x.features, x.indices, shape, batch_size))

    for message, call in {
        "must be odd": lambda: spconv.SubMConv3d(IN, IN, 2),
        "groups is 5": lambda: spconv.SubMConv3d(IN, IN, 3, groups=5),
        "or 2 of them": lambda: spconv.SparseMaxPool2d((2, 2, 2)),
        "must be a SparseConvTensor": lambda: layer(x.features),
        "this layer is 3D": lambda: layer(cloud(2)),
        r"features has shape \[60, 4\]": lambda: layer(cloud(channels=4)),
        r"features has shape \[9, 5\]": lambda: layer(x.replace_feature(x.features[:9])),
        r"spatial_shape\[1\] = 6, column 2 of indices holds 6": lambda: within([6, 6, 8]),
        "batch_size = 2, column 0": lambda: within([6, 7, 8], 2),
        r"over 2\*\*62 cells": lambda: within([2**21] * 3),
        "which is empty": lambda: spconv.SparseConv3d(IN, IN, 7)(x),
        "only submanifold layers may share": lambda: strided(coarse),
        "taken by a strided layer": lambda: layer(coarse),
        "no regular convolution or pool": lambda: inverse(layer(x)),
        r"had \[2, 2, 2\]": lambda: spconv.SparseInverseConv3d(IN, IN, 3, "a")(coarse),
        "not the indices": lambda: inverse(shuffled),
        "the same indices": lambda: spconv.AddTable()([coarse, shuffled]),
        "of one batch size": lambda: sparse_add(x, coarse),
        "make a grid of": lambda: PointToVoxel([0, 1], [0, 0, 2, 2], 2, 9, 3),
    }.items():
        with pytest.raises(BrazeError, match=message):
            call()
