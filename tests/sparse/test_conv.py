"""Convolution against PyTorch's dense one, and resampling."""

from dataclasses import replace
from unittest import mock

import psutil
import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import braze.sparse as sp
from braze import ops
from braze.conformance import Case, run_case
from braze.conformance import sparse as trials
from braze.errors import ArgumentError
from braze.ops.sparse import neighbour_map, pack_conv_weight, sparse_conv
from braze.sparse import maps

counts = st.lists(st.integers(0, 120), min_size=1, max_size=3).filter(any)
seeds = st.integers(0, 2**16)
widths = st.sampled_from([(1, 3), (5, 37), (19, 16)])


def triples(*choices):
    return st.tuples(*[st.sampled_from(choices)] * 3)


def densify(feats, coords, batch_size, extent):
    volume = feats.new_zeros(batch_size, *extent, feats.shape[1])
    return volume.index_put(coords.unbind(1), feats).movedim(-1, 1)


def read(volume, coords):
    return volume.movedim(1, -1)[coords.unbind(1)]


def extent_of(x):
    return (x.coords[:, 1:].amax(0) + 1).tolist()


@settings(max_examples=40)
@given(counts, widths, triples(1, 3, 5), triples(1, 2), st.booleans(), seeds)
def test_submanifold(scatter, agree, counts, widths, size, dilation, bias, seed):
    assume(size != (1, 1, 1))
    x = scatter(counts, widths[0], seed=seed)
    layer = sp.SparseConv3d(*widths, size, dilation=dilation, bias=bias)

    def oracle():
        volume = densify(x.feats, x.coords, len(counts), extent_of(x))
        weight = layer.conv.weight.movedim(-1, 1)
        return read(F.conv3d(volume, weight, layer.conv.bias, 1, "same", dilation), x.coords)

    agree(lambda: layer(x).feats, oracle, [x.feats.requires_grad_(), *layer.parameters()])


@settings(max_examples=40)
@given(counts, widths, triples(1, 2, 3), triples(1, 2, 3), triples(1, 2), triples(0, 1, 2), seeds)
def test_regular_and_inverse(scatter, agree, counts, widths, size, stride, dilation, padding, seed):
    x = scatter(counts, widths[0], seed=seed)
    extent = extent_of(x)
    assume(min(extent) >= 5 and not size == stride == (1, 1, 1))
    layer = sp.SparseConv3d(*widths, size, stride, dilation, padding, indice_key="a")

    def convolve(feats, weight, bias=None):
        volume = densify(feats, x.coords, len(counts), extent)
        return F.conv3d(volume, weight.movedim(-1, 1), bias, stride, padding, dilation)

    reached = convolve(torch.ones(len(x.feats), 1), torch.ones(1, *size, 1))[:, 0]
    y = layer(x)
    assert y.coords.tolist() == reached.nonzero().tolist()
    assert y.dense().shape[2:] == reached.shape[1:]
    agree(
        lambda: layer(x).feats,
        lambda: read(convolve(x.feats, *layer.parameters()), y.coords),
        [x.feats.requires_grad_(), *layer.parameters()],
    )

    inverse = sp.SparseInverseConv3d(widths[0], widths[1], size, stride, indice_key="a")
    y = y.replace(torch.randn(len(y.feats), widths[0], requires_grad=True))

    def transposed():  # The adjoint of a convolution is the gradient of its input.
        probe = torch.zeros(len(x.feats), widths[1], requires_grad=True)
        forward = read(convolve(probe, inverse.conv.weight.transpose(0, -1)), y.coords)
        return (
            torch.autograd.grad(forward, probe, y.feats, create_graph=True)[0] + inverse.conv.bias
        )

    assert torch.equal(inverse(y).coords, x.coords)
    agree(lambda: inverse(y).feats, transposed, [y.feats, *inverse.parameters()])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_rounded_once(backend, scatter, dtype):
    x, layer = scatter([300], 19, dtype=dtype), sp.SparseConv3d(19, 16, 3).to(dtype)
    narrow = layer(x).feats
    expected = layer.float()(x.float()).feats.to(dtype)
    # A dot product of bfloat16 pairs sums in another order, which can tip a rounding.
    assert (narrow != expected).float().mean() < 0.002
    torch.testing.assert_close(narrow, expected)


@torch.no_grad()
def test_new_weights_are_used_at_once(scatter):
    x, layer = scatter([50], 5), sp.SparseConv3d(5, 37, 3, bias=False)
    before = layer(x).feats
    layer.conv.weight.data *= 2
    assert torch.equal(layer(x).feats, 2 * before)


def test_more_rows_than_a_thread_keeps_staged():
    sizes = {"voxels": 9000, "sites": 700, "taps": 27, "depth": 450, "columns": 9}
    assert run_case(
        Case(trials.sparse_conv, sizes | {"format": "int8", "activation": "silu"})
    ).passed


def test_maps_are_made_once_for_each_coordinate_set(scatter):
    x, conv = scatter([90, 20], 5), sp.SparseConv3d(5, 5, 3)
    net = torch.nn.Sequential(conv, sp.SparseDownsample(2), conv, sp.SparseUpsample(2), conv)
    with mock.patch.object(maps, "neighbour_map", wraps=neighbour_map) as made:
        y = net(x)
        net((y * 2).to("cpu").detach().replace(y.feats, y.coords.clone()))
    assert made.call_count == 2


@pytest.mark.parametrize("change", ["replace", "assign", "in place"])
def test_maps_follow_changed_coords(backend, scatter, change):
    x, other, layer = scatter([90], 5), scatter([90], 5, seed=1), sp.SparseConv3d(5, 5, 3)
    layer(x)
    if change == "replace":
        x = x.replace(x.feats, other.coords)
    elif change == "assign":
        x.coords = other.coords
    else:
        x.coords.copy_(other.coords)
    assert torch.equal(layer(x).feats, layer(other.replace(x.feats)).feats)


def test_editing_a_result_spoils_no_cache(scatter):
    x, down = scatter([90], 5), sp.SparseDownsample(2)
    expected = down(x).coords.clone()
    down(x).coords[:, 1:] += 1
    assert torch.equal(down(x).coords, expected)


def test_neighbours_do_not_wrap_round_the_grid(backend):
    corners = torch.cartesian_prod(torch.arange(2), *[torch.tensor([0, 4095])] * 3)
    offsets = torch.cartesian_prod(*[torch.tensor([-1, 0, 1])] * 3)
    expected = torch.full((27, 16), -1, dtype=torch.int32)
    expected[13] = torch.arange(16)
    assert torch.equal(neighbour_map(corners, corners, offsets), expected)


@pytest.mark.skipif(psutil.virtual_memory().available < 4 << 30, reason="needs 4 GiB free")
@torch.no_grad()
def test_features_over_2_gib():
    # Untouched pages cost nothing, so only the ends are filled and read.
    rows, depth, ends = 900_000, 601, torch.tensor([0, 1, 899_998, 899_999])
    x = torch.empty(rows, depth)
    x[ends] = torch.randn(4, depth)
    assert x[:-2].nbytes > 2**31
    weight = torch.randn(7, 1, depth)
    torch.testing.assert_close(
        sparse_conv(x, weight, ends[None]), ops.linear(x[ends], weight[:, 0]), atol=1e-4, rtol=1e-4
    )


def test_resampling_has_gradients(scatter):
    x = scatter([30, 0, 9], 2, dtype=torch.float64)
    net = torch.nn.Sequential(sp.SparseDownsample(2), sp.SparseUpsample(2), sp.SparseSubdivide())
    assert torch.autograd.gradcheck(lambda f: net(x.replace(f)).feats, x.feats.requires_grad_())


def test_upsampling_needs_its_downsample(scatter):
    x = scatter([60], 5)
    coarse = sp.SparseDownsample(2)(x)
    moved = coarse.replace(coarse.feats, coarse.coords.flip(0))
    for y, factor in ((x, 2), (coarse, 3), (moved, 2), (sp.SparseSubdivide()(coarse), 2)):
        with pytest.raises(ArgumentError, match="not made by a SparseDownsample"):
            sp.SparseUpsample(factor)(y)


def test_layers_that_keep_the_voxels_keep_the_way_back(scatter):
    x = scatter([60], 5)
    net = torch.nn.Sequential(
        sp.SparseDownsample(2),
        sp.SparseConv3d(5, 5, 1, padding=0),
        sp.SparseConv3d(5, 5, 2, 2, indice_key="a"),
        sp.SparseInverseConv3d(5, 5, 2, 2, indice_key="a"),
        sp.SparseUpsample(2),
    )
    x.register_spatial_cache("key", 7)
    y = net(x)
    assert torch.equal(y.coords, x.coords)
    assert y.get_spatial_cache("key") == 7


def test_bad_layers_and_inputs(scatter):
    x = scatter([60], 5)
    far = sp.SparseTensor(torch.ones(1, 5), torch.tensor([[0, 4095, 0, 0]]))
    strided, taps = sp.SparseConv3d(5, 5, 2, 2, indice_key="a")(x), far.coords[:, 1:]
    for message, call in {
        "needs odd sizes": lambda: sp.SparseConv3d(5, 5, 2),
        "stride is 0": lambda: sp.SparseConv3d(5, 5, 3, 0),
        "one for each axis": lambda: sp.SparseDownsample((2, 2)),
        r"feats has shape \[60, 5\]": lambda: sp.SparseConv3d(4, 5, 3)(x),
        "indice_key='b'": lambda: sp.SparseInverseConv3d(5, 5, 2, indice_key="b")(strided),
        r"had \(2, 2, 2\)": lambda: sp.SparseInverseConv3d(5, 5, 3, indice_key="a")(strided),
        "subdividing": lambda: sp.SparseSubdivide()(far),
        "puts sites out": lambda: sp.SparseConv3d(5, 5, 3, padding=2)(far),
        "too large for 3 axes": lambda: neighbour_map(*[far.coords] * 2, taps, grid_size=2**21),
        "batch column of sites": lambda: neighbour_map(
            far.coords, far.coords + 4, taps, grid_size=2**20
        ),
        "not 2 taps": lambda: replace(pack_conv_weight(torch.ones(1, 1, 5), "none"), taps=2),
        "neighbours holds 60": lambda: sparse_conv(
            x.feats, torch.ones(1, 1, 5), torch.tensor([[60]])
        ),
        "coords holds 4096": lambda: neighbour_map(far.coords + 1, far.coords, far.coords[:, 1:]),
    }.items():
        with pytest.raises(ArgumentError, match=message):
            call()
