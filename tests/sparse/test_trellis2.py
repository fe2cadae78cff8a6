"""TRELLIS.2's tensors and layers, against dense PyTorch."""

import importlib
import pickle
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import braze.sparse.trellis2 as sp
from braze import ops
from braze.errors import ArgumentError, ArgumentTypeError, SettingError

WIDTH, HEADS = 32, 2


@pytest.fixture
def voxels(scatter):
    def make(counts, *row, **options):
        x = scatter(counts, *row, **options)
        return sp.SparseTensor(x.feats.requires_grad_(), x.coords, x.shape)

    return make


def grid_of(x, side=8, fill=0.0):
    """[B, X, Y, Z, C]."""
    empty = x.feats.new_full((len(x), side, side, side, x.feats.shape[1]), fill)
    return empty.index_put(x.coords.unbind(1), x.feats)


def occupied(x, side=8):
    return grid_of(x.replace(torch.ones(len(x.feats), 1)), side)


def at(grid, x):
    return grid[x.coords.unbind(1)]


def channels_first(function, grid, *args, **kwargs):
    return function(grid.movedim(-1, 1), *args, **kwargs).movedim(1, -1)


def fold(grid, factor):
    """Each cell's children side by side, x varying fastest."""
    batch, side = len(grid), grid.shape[1] // factor
    cells = grid.view(batch, side, factor, side, factor, side, factor, -1)
    return cells.permute(0, 1, 3, 5, 6, 4, 2, 7).flatten(4)


def test_sequences():
    items = [torch.randn(count, 3, 2) for count in (4, 0, 2)]
    x = sp.VarLenTensor.from_tensor_list(items)
    assert (len(x), x.ndim, x.shape) == (3, 3, (3, 3, 2))
    assert (x.seqlen.tolist(), x.cum_seqlen.tolist()) == ([4, 0, 2], [0, 4, 4, 6])
    assert x.batch_boardcast_map.tolist() == [0, 0, 0, 0, 2, 2]
    assert x.layout == sp.VarLenTensor.layout_from_seqlen(x.seqlen)
    assert sp.VarLenTensor(items[0]).layout == [slice(0, 4)]
    for actual, expected in [
        (pickle.loads(pickle.dumps(x)), items),
        (x[[2, -3]], [items[2], items[0]]),
        (sp.varlen_cat([x[1:], x]), items[1:] + items),
        (sp.varlen_cat([x, -x], -1), [torch.cat((each, -each), -1) for each in items]),
        (sp.varlen_unbind(x, 0)[2], items[2:]),
        (sp.varlen_unbind(x, 1)[1], [each[:, 1] for each in items]),
        (np.float64(2) * x.reshape(-1), [2 * each.flatten(1) for each in items]),
        (
            x.half() * torch.arange(3.0).view(3, 1, 1),
            [i * items[i].half().float() for i in (0, 1, 2)],
        ),
    ]:
        torch.testing.assert_close(actual.to_tensor_list(), expected, atol=0, rtol=0)
    padded = torch.nn.utils.rnn.pad_sequence(items, batch_first=True)
    for length, expected in ((None, padded), (3, padded[:, :3])):
        dense, mask = x.to_dense(length)
        assert torch.equal(dense, expected)
        assert torch.equal(mask, expected[..., 0, 0] != 0)


@pytest.mark.parametrize("dims", [(1,), (-1,), (1, 2)])
def test_reductions_take_each_item_whole(voxels, dims):
    x = voxels([5, 2, 9], 3, 2)
    items = x.to_tensor_list()[0]
    for name in ("sum", "mean"):
        expected = torch.stack([getattr(each, name)((0, *dims)) for each in items])
        torch.testing.assert_close(getattr(x, name)(list(dims)), expected)
        torch.testing.assert_close(getattr(x, name)(0), getattr(x.feats, name)(0))
        torch.testing.assert_close(getattr(x, name)(), getattr(x.feats, name)())
    products = torch.stack([each.abs().log().sum((0, *dims)).exp() for each in items])
    torch.testing.assert_close(x.prod(dims).abs(), products, atol=0, rtol=1e-4)
    spreads = torch.cat([each.std((0, *dims), correction=0, keepdim=True) for each in items])
    torch.testing.assert_close((x + 100).std(dims, keepdim=True), spreads, atol=1e-4, rtol=0)


def test_a_sparse_tensor_is_a_sequence_at_voxels(voxels):
    x = voxels([5, 0, 9, 0], 3)
    again = sp.SparseTensor.from_tensor_list(*x[[3, 2, 1, 0]][::-1].to_tensor_list())
    assert torch.equal(again.feats, x.feats)
    assert torch.equal(again.coords, x.coords)
    assert again.seqlen.tolist() == [5, 0, 9, 0]
    assert x.spatial_shape == tuple(x.coords[:, 1:].amax(0) + 1)
    dense = x.to_dense().movedim(1, -1)
    assert dense.shape == (4, *x.spatial_shape, 3)
    assert torch.equal(at(dense, x), x.feats)
    assert (x.half() * torch.ones(4, 1)).dtype == torch.float32
    derived = x + x, x[0], x.half(), sp.sparse_cat([x, x]), sp.SparseLinear(3, 2)(x)
    for each in (*derived, sp.SparseTensor.full((0, 0, 0, 1, 1, 1), (1, 2), 0.0)):
        assert type(each) is sp.SparseTensor
        assert isinstance(each, sp.VarLenTensor)


@pytest.mark.parametrize(("size", "dilation"), [(3, 1), (1, 1), ((3, 1, 5), (2, 1, 1))])
def test_convolution(voxels, agree, size, dilation):
    x, conv = voxels([90, 0, 40], 5), sp.SparseConv3d(5, 7, size, dilation=dilation)
    assert list(conv.state_dict()) == ["weight", "bias"]

    def oracle():
        options = {"padding": "same", "dilation": dilation}
        weight = conv.weight.movedim(-1, 1)
        return at(channels_first(F.conv3d, grid_of(x), weight, conv.bias, **options), x)

    agree(lambda: conv(x).feats, oracle, [x.feats, *conv.parameters()])


@pytest.mark.parametrize("factor", [2, 3])
@pytest.mark.parametrize("mode", ["mean", "max", "channels"])
def test_coarsening_and_back(voxels, agree, mode, factor):
    x, side = voxels([60, 0, 9], 3), 12
    down, up = sp.SparseSpatial2Channel(factor), sp.SparseChannel2Spatial(factor)
    if mode != "channels":
        down, up = sp.SparseDownsample(factor, mode), sp.SparseUpsample(factor)
    y, is_full = down(x), fold(occupied(x, side), factor)
    assert torch.equal(y.coords.long(), is_full.any(-1).nonzero())
    assert torch.equal(y.get_spatial_cache("subdivision"), at(is_full, y).bool())

    def oracle():
        if mode == "max":
            return channels_first(F.max_pool3d, grid_of(x, side, -torch.inf), factor)
        if mode == "mean":
            sums = channels_first(F.avg_pool3d, grid_of(x, side), factor, divisor_override=1)
            return sums / is_full.sum(-1, keepdim=True).clamp(min=1)
        return fold(grid_of(x, side), factor)

    def fine_oracle():
        if mode == "channels":
            return grid_of(x, side)
        return channels_first(F.interpolate, oracle(), scale_factor=factor)

    agree(lambda: down(x).feats, lambda: at(oracle(), y), [x.feats])
    agree(lambda: up(down(x)).feats, lambda: at(fine_oracle(), x), [x.feats])

    # The way back wins over a subdivision, until it is forgotten.
    mask = y.replace(at(is_full, y).bool())
    assert torch.equal(up(y, y.replace(~mask.feats)).coords, x.coords)
    kept = y.detach()
    y.clear_spatial_cache()
    assert y.get_spatial_cache("subdivision") is None
    assert torch.equal(up(kept).coords, x.coords)
    with pytest.raises(ArgumentError, match="needs a subdivision"):
        up(y)
    chosen = up(y, mask)
    assert torch.equal(occupied(chosen, side), occupied(x, side))
    torch.testing.assert_close(chosen.feats, at(fine_oracle(), chosen))
    assert up(y, mask.replace(mask.feats & False)).seqlen.tolist() == [0, 0, 0]


def test_nested_levels_lead_back_and_children_keep_their_parents_order(voxels):
    x = voxels([70, 20], 2)
    down, up = sp.SparseSpatial2Channel().eval(), sp.SparseChannel2Spatial()
    back = up(up(down(down(x))))
    assert torch.equal(back.coords, x.coords)
    assert torch.equal(back.feats, x.feats)
    parents = sp.SparseTensor(torch.arange(16.0).view(2, 8), torch.tensor([[0, 5, 0, 0], [0] * 4]))
    children = up(parents, parents.replace(torch.isin(parents.feats, torch.tensor([1, 4, 10]))))
    assert children.coords.tolist() == [[0, 11, 0, 0], [0, 10, 0, 1], [0, 0, 1, 0]]
    assert children.feats.tolist() == [[1], [4], [10]]


@torch.no_grad()
def test_the_largest_released_resolution(voxels):
    near = voxels([90], 5)
    far = sp.SparseTensor(near.feats, near.coords + torch.tensor([0, 1528, 1020, 0]))
    net = torch.nn.Sequential(
        sp.SparseConv3d(5, 7, 3), sp.SparseSpatial2Channel(), sp.SparseChannel2Spatial()
    )
    assert torch.equal(net(far).feats, net(near).feats)


def rotated(x, coords, rope_freq):
    count = x.shape[-1] // 6
    speeds = rope_freq[0] / rope_freq[1] ** (torch.arange(count) / count)
    angles = F.pad((coords[:, 1:, None] * speeds).flatten(1), (0, x.shape[-1] // 2 - 3 * count))
    pairs = torch.complex(x[..., 0::2], x[..., 1::2]) * torch.exp(1j * angles)[:, None]
    return torch.view_as_real(pairs).flatten(-2)


def masked_attention(q, k, v, query_groups, key_groups):
    """Rows see those whose group, a row of numbers, is the same."""
    is_seen = (query_groups[:, None] == key_groups).all(-1)
    scores = torch.einsum("qhd,khd->hqk", q, k) * q.shape[-1] ** -0.5
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~is_seen, -torch.inf).softmax(-1), v)


def cubes(x, size, shift=0):
    return torch.column_stack((x.coords[:, 0], (x.coords[:, 1:] + torch.tensor(shift)) // size))


def linear(layer, x):
    return F.linear(x, layer.weight, layer.bias)


def attention_oracle(layer, rows, x, options, context=None):
    def heads(projection, source):
        return linear(projection, source).view(len(source), -1, HEADS, WIDTH // HEADS).unbind(1)

    if context is None:
        q, k, v = heads(layer.to_qkv, rows)
    else:
        q, k, v = *heads(layer.to_q, rows), *heads(layer.to_kv, torch.cat(context))
    q = F.rms_norm(q, q.shape[-1:], eps=0) * layer.q_rms_norm.gamma
    k = F.rms_norm(k, k.shape[-1:], eps=0) * layer.k_rms_norm.gamma
    if context is not None:
        items = torch.cat([torch.full((len(each), 1), i) for i, each in enumerate(context)])
        return linear(layer.to_out, masked_attention(q, k, v, x.coords[:, :1], items).flatten(1))
    q, k = (rotated(each, x.coords, options.get("rope_freq", (1, 10000))) for each in (q, k))
    groups = cubes(x, options.get("window_size", 99), options.get("shift_window", 0))
    out = masked_attention(q, k, v, groups, groups)
    if options["attn_mode"] == "double_windowed":
        shifted = cubes(x, options["window_size"], options["window_size"] // 2)
        out = torch.stack((out[:, 1], masked_attention(q, k, v, shifted, shifted)[:, 0]), 1)
    return linear(layer.to_out, out.flatten(1))


def block_oracle(block, x, options, mod, context):
    def norm(layer, rows):
        return F.layer_norm(rows, (WIDTH,), layer.weight, layer.bias, 1e-6)

    def add(rows, layer, branch, shift=0, scale=0, gate=1):
        return rows + gate * branch(norm(layer, rows) * (1 + scale) + shift)

    def mlp(rows):
        first, _, second = block.mlp.mlp
        return linear(second, F.gelu(linear(first, rows), approximate="tanh"))

    chunks = ()
    if mod is not None:
        is_shared = options.get("share_mod")
        mod = (
            mod + block.modulation if is_shared else linear(block.adaLN_modulation[1], F.silu(mod))
        )
        chunks = mod[x.coords[:, 0]].chunk(6, 1)
    attn = block.attn if context is None else block.self_attn
    rows = add(x.feats, block.norm1, lambda h: attention_oracle(attn, h, x, options), *chunks[:3])
    if context is None:
        return add(rows, block.norm2, mlp, *chunks[3:])
    rows = add(rows, block.norm2, lambda h: attention_oracle(block.cross_attn, h, x, {}, context))
    return add(rows, block.norm3, mlp, *chunks[3:])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SparseTransformerBlock", {"attn_mode": "double_windowed", "window_size": 4}),
        (
            "SparseTransformerCrossBlock",
            {"attn_mode": "windowed", "window_size": 3, "shift_window": (1, 0, 2), "ln_affine": 1},
        ),
        ("ModulatedSparseTransformerBlock", {"attn_mode": "full", "use_checkpoint": True}),
        (
            "ModulatedSparseTransformerCrossBlock",
            {"attn_mode": "full", "share_mod": True, "rope_freq": [0.7, 50.0]},
        ),
    ],
)
def test_blocks(voxels, agree, name, options):
    x, mod, context = voxels([50, 13], WIDTH), None, None
    keywords = options | {"num_heads": HEADS, "use_rope": True, "qk_rms_norm": True}
    more = []
    if "Modulated" in name:
        more.append(mod := torch.randn(2, 6 * WIDTH if "share_mod" in options else WIDTH) / 2)
    if "Cross" in name:
        keywords |= {"ctx_channels": 6, "qk_rms_norm_cross": True}
        more.append(
            sp.VarLenTensor.from_tensor_list(context := [torch.randn(n, 6) for n in (3, 8)])
        )
    block = getattr(sp.transformer, name)(WIDTH, **keywords)
    with torch.no_grad():
        for parameter in block.parameters():  # Gains of 1 would commute with the rotation.
            parameter.add_(torch.randn_like(parameter), alpha=0.3 / parameter.shape[-1] ** 0.5)
    agree(
        lambda: block(x, *more).feats,
        lambda: block_oracle(block, x, options, mod, context),
        [x.feats, *block.parameters()],
    )


def test_windowed_cross_attention(voxels, agree):
    fine = voxels([120, 40], 2 * HEADS * 16, side=8)
    q = sp.SparseDownsample(2)(fine).detach()
    q = q.replace(torch.randn(len(q.feats), HEADS, 16, requires_grad=True))

    def oracle():
        k, v = fine.feats.view(-1, 2, HEADS, 16).unbind(1)
        return masked_attention(q.feats, k, v, cubes(q, 2, 1), cubes(fine, 4, 2))

    def attend(kv_window=4):
        kv = fine.reshape(2, HEADS, 16)
        return sp.sparse_windowed_scaled_dot_product_cross_attention(q, kv, 2, kv_window, 1, 2)

    agree(lambda: attend().feats, oracle, [q.feats, fine.feats])
    with pytest.raises(ArgumentError, match="windows do not match"):
        attend(3)


def test_bad_arguments(voxels):
    x, rows = voxels([4, 3], 8), torch.ones(5, 2)
    sequences, conv = sp.VarLenTensor(rows), sp.SparseConv3d(8, 8, 3)
    for message, call in {
        "must follow one another": lambda: sp.VarLenTensor(rows, [slice(0, 2), slice(3, 5)]),
        "the 4 rows of layout": lambda: sp.VarLenTensor(rows, [slice(0, 4)]),
        "the 5 rows of layout": lambda: sequences.replace(rows[1:]),
        "rows do not match": lambda: sp.VarLenTensor.from_tensor_list([rows, rows.T]),
        "items' rows": lambda: sp.SparseTensor.from_tensor_list([rows], [x.coords]),
        "dim is 2": lambda: sequences.mean(2),
        "odd kernel_size": lambda: sp.SparseConv3d(1, 1, 3, stride=2),
        "no inverse": lambda: sp.SparseInverseConv3d(1, 1, 3),
        "BACKEND=spconv": lambda: conv.load_state_dict({"conv.weight": conv.weight}, strict=False),
        "subdivision has dtype": lambda: sp.SparseUpsample(2)(x, x),
        "subdivision has shape": lambda: sp.SparseUpsample(3)(x, x.replace(x.feats > 0)),
        "among 27 children": lambda: sp.SparseChannel2Spatial(3)(x),
        "even num_heads": lambda: sp.SparseMultiHeadAttention(
            9, 3, 9, "self", "double_windowed", 2
        ),
        "attn_mode": lambda: sp.SparseMultiHeadAttention(8, 2, attn_mode="serialized"),
        "rope_freq": lambda: sp.SparseRotaryPositionEmbedder(12, rope_freq=10000.0),
    }.items():
        with pytest.raises(ArgumentError, match=message):
            call()
    with pytest.raises(ArgumentTypeError, match="must be a SparseTensor, not VarLenTensor"):
        sp.SparseMultiHeadAttention(2, 1, use_rope=True)(sequences)


def test_switches(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("SPARSE_CONV_BACKEND", "none")
        patch.setenv("SPARSE_ATTN_BACKEND", "flash_attn_3")
        config = importlib.reload(sp.config)
        assert (config.CONV, config.ATTN) == ("none", "flash_attn_3")
        config.set_conv_backend("spconv")
        config.set_attn_backend("xformers")
        assert (config.CONV, config.ATTN) == ("spconv", "xformers")
        patch.setenv("SPARSE_CONV_BACKEND", "flexgemm")
        with pytest.raises(SettingError, match="SPARSE_CONV_BACKEND='flexgemm'"):
            importlib.reload(config)
    assert importlib.reload(config).CONV == "flex_gemm"


@torch.no_grad()
def test_low_precision_reaches_the_operator(voxels, monkeypatch):
    attend = mock.Mock(side_effect=lambda q, *_, low_precision: q)
    monkeypatch.setattr(ops, "varlen_attention", attend)
    x, layer = voxels([9], WIDTH), sp.SparseMultiHeadAttention(WIDTH, HEADS)
    layer(x)
    layer.low_precision = True
    layer(x)
    assert [call.kwargs["low_precision"] for call in attend.call_args_list] == [False, True]
