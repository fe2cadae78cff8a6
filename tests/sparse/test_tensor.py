"""`SparseTensor`, beyond what the recordings show."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
import torch

import braze.sparse as sp
from braze.errors import ArgumentError, BrazeError


@pytest.mark.parametrize(
    ("coords", "message"),
    [
        ([[0, 1, 2, 3], [0, 0, 0, 0], [0, 1, 2, 3]], "duplicate voxels: rows 0 and 2"),
        ([[0, 1, 2, 3], [0, 1, 2, 3]], "duplicate"),
        ([[0, 1, -2, 3]], "negative y, -2"),
        ([[-1, 1, 2, 3]], "negative batch index"),
        ([[0, 1, 2, 4096]], "z 4096, out of the range 0 to 4095"),
        ([[0, 2**32, 2, 3]], "x 4294967296, out of the range"),
        ([[2**31 - 1, 1, 2, 3]], "batch index 2147483647, out of the range"),
        ([[0, 1, 1, 1], [1, 1, 1, 1], [0, 2, 2, 2]], "sorted by batch index, but row 2"),
        ([[1, 2, 3]], r"must be \[voxels, 4\]"),
        ([[0.0, 1.0, 2.0, 3.0]], "dtype torch.float32"),
    ],
)
def test_bad_coords(scatter, coords, message):
    feats, coords = torch.ones(len(coords), 2), torch.tensor(coords)
    with pytest.raises(ArgumentError, match=message):
        sp.SparseTensor(feats, coords)
    with pytest.raises(ArgumentError, match=message):
        scatter([3, 3], 2).replace(feats, coords)


def test_rows_that_do_not_match(scatter):
    x, one = scatter([4, 3], 2), scatter([1, 0], 2)
    for call in (
        lambda: sp.SparseTensor(x.feats[1:], x.coords),
        lambda: x.replace(x.feats[1:]),
        lambda: setattr(x, "feats", x.feats[1:]),
        lambda: x + one,
        lambda: x * torch.ones(5, 2),
        lambda: sp.sparse_cat([x, one], 1),
        lambda: sp.sparse_cat([x, scatter([2], 3)]),
        lambda: sp.sparse_batch_broadcast(x, torch.ones(3, 2)),
    ):
        with pytest.raises(ArgumentError, match="not match"):
            call()
    with pytest.raises(ArgumentError, match="batch size is 1"):
        sp.SparseTensor(x.feats, x.coords, (1, 2))
    with pytest.raises(ArgumentError, match="layout is"):
        sp.SparseTensor(x.feats, x.coords, layout=[slice(0, 3), slice(3, 7)])
    assert x.feats.shape == (7, 2)


def test_empty_items_keep_their_places(scatter):
    x = scatter([0, 4, 0], 2)
    assert [len(item.feats) for item in x] == [0, 4, 0]
    assert x[0].shape == (1, 2)
    assert x[1:1].shape == (0, 2)
    assert sp.sparse_cat([x, x]).layout[3:] == [slice(4, 4), slice(4, 8), slice(8, 8)]
    assert x[2].dense().shape == (1, 2, 0, 0, 0)
    assert x[2].reshape(1, -1).feats.shape == (0, 1, 2)
    assert sp.SparseTensor(x.feats[:0], x.coords[:0]).shape == (0, 2)
    assert sp.SparseTensor.full((2, 0, 0, 1, 1, 1), (2, 3), 1.0).layout == [slice(0, 0)] * 2


def test_a_box_that_ends_before_it_starts():
    with pytest.raises(ArgumentError, match="negative size"):
        sp.SparseTensor.full((5, 0, 0, 1, 1, 1), (2, 3), 1.0)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int32, torch.int64])
def test_any_signed_integers_choose_items(scatter, dtype):
    x = scatter([4, 3], 2)
    chosen = x[torch.tensor([-1, 0], dtype=dtype)]
    assert torch.equal(chosen.feats, x.feats.roll(3, 0))


def test_bad_indices(scatter):
    x = scatter([4, 3], 2)
    for index in ([0], (0, 1), 1.0, torch.tensor([True]), torch.tensor(0), torch.ones(1)):
        with pytest.raises(ArgumentError):
            x[index]
    for index in (2, -3, torch.tensor([0, 2])):
        with pytest.raises(IndexError, match="batch of 2") as caught:
            x[index]
        assert isinstance(caught.value, BrazeError)


def test_what_samplers_and_datasets_do(scatter):
    x = scatter([4, 3], 2)
    assert torch.equal(sum([np.float64(2) * x, x, torch.tensor(1) * x]).feats, 4 * x.feats)
    x._shape = torch.Size([3, 2])
    assert x.shape == (-x).shape == (3, 2)
    assert x.layout[2] == slice(7, 7)
    x.feats = torch.ones(7, 5)
    assert x.shape == (3, 5)


@pytest.mark.parametrize(
    ("args", "kwargs"),
    [
        (("meta", torch.float16), {}),
        (("meta",), {"dtype": torch.float16}),
        ((torch.float16,), {"device": "meta"}),
        ((), {"device": "meta", "dtype": torch.float16}),
    ],
)
def test_coords_follow_the_device_only(scatter, args, kwargs):
    x = scatter([4, 3], 2)
    y = x.to(*args, **kwargs, non_blocking=True)
    assert (y.dtype, y.coords.dtype) == (torch.float16, torch.int32)
    assert y.device == y.coords.device == y.grid.voxels.starts.device == torch.device("meta")
    assert y.layout == x.layout


def test_constructor_forms(scatter):
    x = scatter([4, 3], 2)
    cache = {}
    for y in (
        sp.SparseTensor(x.data, x.shape, x.layout, scale=(2, 2, 2), spatial_cache=cache),
        sp.SparseTensor(data=x.data, layout=x.layout, scale=(2, 2, 2), spatial_cache=cache),
        sp.SparseTensor(x.feats, x.coords, scale=(2, 2, 2), spatial_cache=cache),
    ):
        assert (y.shape, y.layout, y._scale) == (x.shape, x.layout, (2, 2, 2))
        assert y.feats is x.feats
        assert y._spatial_cache is cache


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_keep_the_way_back(scatter, duplicate):
    coarse = sp.SparseDownsample(2)(scatter([40, 0], 2))
    coarse.register_spatial_cache("key", 7)
    twin, up = duplicate(coarse), sp.SparseUpsample(2)
    assert twin.get_spatial_cache("key") == 7
    assert torch.equal(up(twin).dense(), up(coarse).dense())


def test_each_scale_has_its_own_cache(scatter):
    levels = [scatter([40], 2)]
    for layer in (sp.SparseDownsample(2), sp.SparseDownsample(3), sp.SparseSubdivide()):
        levels.append(layer(levels[-1]))
    for number, level in enumerate(levels):
        level.register_spatial_cache("level", number)
    assert [level.get_spatial_cache() for level in levels] == [{"level": n} for n in range(4)]


def test_maps_are_freed_with_their_tensors(scatter):
    gc.disable()
    try:
        x = scatter([40], 2)
        y = sp.SparseConv3d(2, 2, 2, 2, indice_key="a")(sp.SparseDownsample(2)(x))
        voxels = weakref.ref(x.grid.voxels)
        del x, y
        assert voxels() is None
    finally:
        gc.enable()
