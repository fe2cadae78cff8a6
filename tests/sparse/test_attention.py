"""Attention against SDPA on each window, with the windows worked out in plain Python."""

import math
from collections import defaultdict

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st

import braze.sparse as sp
from braze.errors import ArgumentError, ArgumentTypeError
from braze.ops.sparse import indexed_attention
from braze.sparse.attention import curves

counts = st.lists(st.integers(0, 330), min_size=1, max_size=3).filter(any)
seeds = st.integers(0, 2**16)
sizes = st.sampled_from([8, 19])
shifts = st.tuples(*[st.integers(0, 9)] * 3)


def sdpa(q, k, v):
    return F.scaled_dot_product_attention(*(x.transpose(0, 1) for x in (q, k, v))).transpose(0, 1)


def by_windows(qkv, windows):
    """`windows` holds lists of query rows, each with a list of key rows."""
    out = torch.full_like(qkv[:, 0], math.nan)
    for queries, keys in windows:
        out[queries] = sdpa(qkv[queries, 0], qkv[keys, 1], qkv[keys, 2])
    return out


@settings(max_examples=30)
@given(counts, sizes, st.tuples(*[st.integers(1, 9)] * 3), shifts, seeds)
@example([330, 256, 257], 8, (7, 7, 7), (0, 0, 0), 0)
@example([90], 8, (3, 4, 2000), (-1, -9, 5000), 0)
def test_windowed(scatter, agree, counts, size, window, shift, seed):
    x = scatter(counts, 3, 2, size, seed=seed)
    cubes = defaultdict(list)
    for row, (item, *place) in enumerate(x.coords.tolist()):
        cube = ((p + s) // w for p, s, w in zip(place, shift, window, strict=True))
        cubes[item, *cube].append(row)
    agree(
        lambda: sp.sparse_windowed_scaled_dot_product_self_attention(x, window, shift).feats,
        lambda: by_windows(x.feats, [(rows, rows) for rows in cubes.values()]),
        [x.feats.requires_grad_()],
    )


def runs(rows, window, shift):
    n, m = len(rows), math.ceil(len(rows) / window)
    if m == 1:
        yield rows, rows
        return
    cuts = [math.floor(i * (n / m) + shift) for i in range(m)] + [n + shift]
    for i in range(m):
        first = math.floor((i + 0.5) * (n / m) + shift - window / 2)
        spans = range(cuts[i], cuts[i + 1]), range(first, first + window)
        yield tuple([rows[position % n] for position in span] for span in spans)


@settings(max_examples=30)
@given(counts, st.integers(2, 300), st.sampled_from(sp.SerializeMode), st.integers(-9, 400), shifts)
@example([491], 48, sp.SerializeMode.Z_ORDER, 0, (0, 0, 0))  # Rounding once lost a voxel here.
def test_serialized(scatter, agree, counts, window, mode, shift, offset):
    x = scatter(counts, 3, 2, 8, side=8)
    axes = (x.coords[:, 1:] + torch.tensor(offset)).T[[1, 0, 2] if mode.value % 2 else [0, 1, 2]]
    codes = (curves.hilbert if mode.value >= 2 else curves.z_order)(*axes).tolist()
    items = [sorted(range(each.start, each.stop), key=codes.__getitem__) for each in x.layout]
    attend = sp.sparse_serialized_scaled_dot_product_self_attention
    agree(
        lambda: attend(x, window, mode, shift, offset).feats,
        lambda: by_windows(x.feats, [run for rows in items for run in runs(rows, window, shift)]),
        [x.feats.requires_grad_()],
    )


def test_curves():
    axes = torch.tensor([(1, 0, 0), (0, 1, 0), (5, 9, 2), (63, 0, 17)]).T
    assert curves.z_order(*axes).tolist() == [4, 2, 1294, 153893]
    assert curves.hilbert(*axes).tolist() == [7, 3, 2008, 117610]
    cube = torch.ones(8, 8, 8).nonzero() + torch.tensor([1016, 512, 8])
    path = cube[curves.hilbert(*cube.T).argsort()]
    assert (path.diff(dim=0).abs().sum(1) == 1).all()
    beyond = sp.SparseTensor(torch.ones(1, 3, 2, 8), torch.tensor([[0, 0, 1024, 0]]))
    with pytest.raises(ArgumentError, match="below 1024"):
        sp.sparse_serialized_scaled_dot_product_self_attention(beyond, 4)


@settings(max_examples=15)
@given(counts, st.integers(1, 40), seeds)
def test_full_and_cross(scatter, agree, counts, length, seed):
    x, context = scatter(counts, 3, 2, 8, seed=seed), torch.randn(len(counts), length, 2, 2, 8)
    items = [list(range(rows.start, rows.stop)) for rows in x.layout if rows.stop > rows.start]
    leaves = [x.feats.requires_grad_(), context.requires_grad_()]
    attend = sp.sparse_scaled_dot_product_attention
    agree(
        lambda: attend(x).feats, lambda: by_windows(x.feats, zip(items, items, strict=True)), leaves
    )

    def oracle():
        pairs = zip(x.layout, context, strict=True)
        return torch.cat([sdpa(x.feats[rows, 0], *kv.unbind(1)) for rows, kv in pairs])

    agree(lambda: attend(q=x.unbind(1)[0], kv=context).feats, oracle, leaves)


def test_a_nan_stays_in_its_window(backend, scatter):
    x = scatter([200], 3, 2, 8)
    x.feats[0, 1] = math.nan
    cubes = x.coords // 4
    spoilt = sp.sparse_windowed_scaled_dot_product_self_attention(x, 4).feats.isnan()
    assert torch.equal(spoilt.flatten(1).any(1), (cubes == cubes[0]).all(1))


def test_large_scores(backend, scatter):
    x = scatter([101], 3, 2, 8) * 30
    rows = list(range(101))
    actual = sp.sparse_windowed_scaled_dot_product_self_attention(x, 8).feats
    torch.testing.assert_close(actual, by_windows(x.feats, [(rows, rows)]), atol=0.02, rtol=0)


def test_bad_arguments(scatter):
    qkv, q, other = scatter([9, 5], 3, 2, 8), scatter([9, 5], 2, 8), scatter([5, 9], 2, 8)
    full = sp.sparse_scaled_dot_product_attention
    rows, starts = torch.arange(14), torch.tensor([0, 14])

    def indexed(*lists):
        return indexed_attention(q.feats, q.feats, q.feats, *lists)

    for message, call in {
        "qkv has shape": lambda: full(q),
        "batch size, 2, does not match": lambda: full(q, torch.ones(3, 4, 2, 2, 8)),
        "rows of k and v do not match": lambda: full(q, q, other),
        "window_size is 0": lambda: sp.sparse_windowed_scaled_dot_product_self_attention(qkv, 0),
        "serialize_mode": lambda: sp.sparse_serialized_scaled_dot_product_self_attention(
            qkv, 4, "z"
        ),
        "attn_mode is 'swin'": lambda: sp.SparseMultiHeadAttention(16, 2, attn_mode="swin"),
        "needs a window_size": lambda: sp.SparseMultiHeadAttention(16, 2, attn_mode="windowed"),
        "do not divide": lambda: sp.SparseMultiHeadAttention(16, 3),
        "needs a context": lambda: sp.SparseMultiHeadAttention(16, 2, type="cross")(q.reshape(-1)),
        "exactly once": lambda: indexed(rows // 2, rows, starts, starts),
        "key_rows holds 14": lambda: indexed(rows, rows + 1, starts, starts),
        "cu_seqlens_k must run": lambda: indexed(rows, rows, starts, starts * 2),
    }.items():
        with pytest.raises(ArgumentError, match=message):
            call()
    with pytest.raises(ArgumentTypeError, match="attention takes"):
        full(q, v=q)
