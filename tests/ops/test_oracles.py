"""What the operators mean, held to PyTorch and transformers and not to our own reference."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from braze import ops, settings
from braze.errors import BrazeWarning


@pytest.fixture(autouse=True, params=["cpu", "reference"])
def backend(request):
    torch.manual_seed(0)
    with settings.override(backend=request.param):
        yield request.param


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def test_linear_with_every_option():
    x, weight, bias = torch.randn(2, 5, 9), torch.randn(22, 9), torch.randn(22)
    gain, residual = torch.randn(9), torch.randn(2, 5, 11)
    gate, up = F.linear(F.rms_norm(x, (9,), gain, 0.1), weight, bias).chunk(2, -1)
    options = {"activation": "silu", "gated": True, "residual": residual}
    actual = ops.linear(x, weight, bias, norm=ops.RmsNorm(gain, 0.1), **options)
    assert_close(actual, F.silu(gate) * up + residual)


@pytest.mark.parametrize(("format", "limit"), [("none", 1e-6), ("int8", 0.013), ("int4", 0.085)])
def test_packed_weights_stand_for_the_matrix(format, limit):
    x, weight = torch.randn(9, 131), torch.randn(70, 131)
    packed = ops.pack_weight(weight, format)
    assert relative_error(ops.linear(x, packed), F.linear(x, weight)) < limit
    assert relative_error(ops.embedding(ints(69, 0, 3), packed), weight[[69, 0, 3]]) < limit


def test_quantised_weights_are_small():
    weight = torch.randn(256, 1024)
    bits = {
        name: ops.pack_weight(weight, name).nbytes * 8 / weight.numel() for name in ("int8", "int4")
    }
    assert 8 < bits["int8"] < 8.7
    assert 4 < bits["int4"] < 5.2


@pytest.mark.parametrize("format", ["int8", "int4"])
def test_zeros_stay_zero_and_nan_stays_in_its_row(format):
    weight, x = torch.randn(20, 131), torch.randn(3, 131)
    weight[7], weight[:, 5], x[0], x[1, 100] = 0, 0, 0, torch.nan
    y = ops.linear(x, ops.pack_weight(weight, format))
    assert not y[0].any()
    assert y[1].isnan().all()
    assert y[2].isfinite().all()
    assert y[2, 7].abs() < 1e-12


def test_a_plain_weight_is_never_stale():
    x, weight = torch.randn(3, 131), torch.randn(5, 131)
    ops.linear(x, weight)
    weight.data.normal_()
    assert_close(ops.linear(x, weight), F.linear(x, weight), atol=1e-4, rtol=1e-5)


def test_norms():
    x, residual, gain, bias = torch.randn(2, 3, 45), torch.randn(2, 3, 45), *torch.randn(2, 45)
    assert_close(ops.rms_norm(x, gain, 0.1), F.rms_norm(x, (45,), gain, 0.1))
    normed, total = ops.layer_norm(x + 100, gain, bias, residual=residual)
    assert torch.equal(total, x + 100 + residual)
    assert_close(normed, F.layer_norm(total, (45,), gain, bias), atol=1e-4, rtol=1e-4)


def test_rotary_is_that_of_transformers():
    from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

    x, angles, positions = torch.randn(4, 3, 64), torch.randn(9, 32), ints(8, 0, 2, 2)
    doubled = angles[positions].repeat(1, 2)
    expected, _ = apply_rotary_pos_emb(x, x, doubled.cos(), doubled.sin())
    assert_close(ops.rotary(x, positions, angles.cos(), angles.sin()), expected)


def test_interleaved_rotary_is_a_complex_product():
    x, angles = torch.randn(4, 3, 64), torch.randn(4, 32)
    turned = torch.view_as_complex(x.view(4, 3, 32, 2)) * torch.exp(1j * angles)[:, None]
    actual = ops.rotary(x, torch.arange(4), angles.cos(), angles.sin(), interleaved=True)
    assert_close(actual, torch.view_as_real(turned).flatten(-2))


def attention_by_hand(query, key, value, window=None, soft_cap=None):
    rows = []
    for position, heads in enumerate(query, len(key) - len(query)):
        seen = slice(max(position + 1 - (window or len(key)), 0), position + 1)
        keys, values = (each[seen].double().repeat_interleave(3, 1) for each in (key, value))
        scores = torch.einsum("hd,khd->hk", heads.double(), keys) / 8
        scores = soft_cap * torch.tanh(scores / soft_cap) if soft_cap else scores
        rows.append(torch.einsum("hk,khd->hd", scores.softmax(-1), values))
    return torch.stack(rows).float()


@pytest.mark.parametrize("options", [{}, {"window": 20}, {"soft_cap": 1.5}])
def test_both_attentions(options):
    query, (key, value) = torch.randn(7, 6, 64), torch.randn(2, 40, 2, 64).half().float()
    expected = attention_by_hand(query, key, value, **options)
    actual = ops.varlen_attention(
        query, key, value, ints(0, 7), ints(0, 40), causal=True, **options
    )
    assert_close(actual, expected)

    caches = torch.zeros(5, 2, 64, 16).half(), torch.zeros(5, 2, 16, 64).half()
    pages = ints(4, 0, 2)
    ops.write_kv(key, value, *caches, (pages[:, None] * 16 + torch.arange(16)).flatten()[:40])
    actual = ops.paged_attention(query, *caches, pages[None], ints(0, 7), ints(40), **options)
    assert_close(actual, expected)


def test_sampling_follows_the_filtered_distribution():
    from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    logits, draws = torch.randn(1, 200) * 2, 4000
    scores = logits / 1.3
    for warper in (TopKLogitsWarper(30), TopPLogitsWarper(0.9), MinPLogitsWarper(0.03)):
        scores = warper(None, scores)
    options = [torch.full((draws,), each) for each in (1.3, 30, 0.9, 0.03)]
    evenly = (torch.arange(draws) + 0.5) / draws
    counts = ops.sample(logits.expand(draws, -1), *options, evenly).bincount(minlength=200)
    assert_close(counts / draws, scores[0].softmax(-1), atol=1.01 / draws, rtol=0)


@pytest.mark.parametrize("uniform", [0.0, 1.0])
def test_sampling_never_draws_a_banned_token(uniform):
    logits = torch.full((1, 200), -torch.inf)
    logits[0, 70:73] = 0
    options = [torch.tensor([each]) for each in (1.0, 0, 1.0, 0.0, uniform)]
    assert ops.sample(logits, *options).item() == (72 if uniform else 70)


def test_gradients_take_the_reference_path():
    x, weight = (torch.randn(*shape, requires_grad=True) for shape in ((5, 8), (24, 8)))

    def block(linear, norm, attend):
        qkv = linear(norm(x), weight).view(5, 3, 2, 4).unbind(1)
        return torch.autograd.grad(attend(*qkv).square().sum(), (x, weight))

    def sdpa(*qkv):
        return F.scaled_dot_product_attention(*(each.transpose(0, 1) for each in qkv))

    ours = block(
        ops.linear, ops.layer_norm, lambda *qkv: ops.varlen_attention(*qkv, *[ints(0, 5)] * 2)
    )
    assert_close(ours, block(F.linear, lambda x: F.layer_norm(x, (8,)), sdpa), atol=1e-3, rtol=1e-4)


def test_autocast_changes_nothing():
    x, weight = torch.randn(3, 9, requires_grad=True), torch.randn(41, 9)
    heads = torch.randn(5, 2, 4).half().requires_grad_()

    def both():
        return ops.linear(x, weight), ops.varlen_attention(*[heads] * 3, *[ints(0, 5)] * 2)

    with torch.autocast("cpu", torch.bfloat16):
        actual = both()
    assert_close(actual, both(), atol=0, rtol=0)


def test_float64_keeps_its_precision_and_says_so(backend, recwarn):
    x, weight = torch.randn(2, 3, 9, dtype=torch.float64)
    assert_close(ops.linear(x, weight), F.linear(x, weight), atol=1e-12, rtol=0)
    said = [
        each for each in recwarn if each.category is BrazeWarning and "float64" in str(each.message)
    ]
    assert len(said) == (backend == "cpu")
