"""What fuses, and into how many kernels."""

import pytest
import torch
import torch.nn.functional as F

import braze
from benchmarks import fusion_chains as chains
from braze import settings
from braze.fusion.rules import products
from tests.fusion.oracle import assert_same, compared, fused, randn

X, Y, GAIN = randn(37, 70), randn(37, 70, seed=1), randn(70, seed=2)


def layer_norm(x, gain):
    centred = x - x.mean(-1, keepdim=True)
    return centred / torch.sqrt(x.var(-1, unbiased=False, keepdim=True) + 1e-5) * gain + gain


def softmax_by_max(x):
    weights = torch.exp(x - x.max(dim=-1, keepdim=True)[0])
    return weights / weights.sum(-1).unsqueeze(-1)


def in_place(x):
    y = x * 2
    y += x
    return y.masked_fill_(x > 1, 0).relu_()


@pytest.mark.parametrize(
    ("program", "arguments", "builder", "operations"),
    [
        (chains.gelu, (X,), "elementwise", 9),
        (chains.rms_norm, (X, Y, GAIN), "reduction", 7),
        (chains.softmax, (X, Y > 1), "reduction", 7),
        (chains.rotary, (X, Y, GAIN), "elementwise", 5),
        (chains.rotary, (randn(2, 9, 3, 70).transpose(1, 2), X[:9], Y[:9]), "elementwise", 5),
        (layer_norm, (X, GAIN), "reduction", 8),
        (softmax_by_max, (X,), "reduction", 5),
        (in_place, (X,), "elementwise", 5),
        (lambda x: (x * 2).T[1::3] + 1, (X,), "elementwise", 2),
        (lambda x: (x * 2).view(-1) + 1, (X,), "elementwise", 2),
        (lambda x: torch.mul(*(x + 1).chunk(2, -1)), (X,), "elementwise", 2),
        (lambda x: torch.cat((x + 1, x[:5] * 2)).relu(), (X,), "elementwise", 4),
        (
            lambda x: F.dropout(x * 2, training=False).float().contiguous() + 1,
            (X,),
            "elementwise",
            2,
        ),
    ],
)
def test_a_chain_is_one_kernel(program, arguments, builder, operations):
    for _ in range(3):  # The third run repeats recorded launches.
        report = fused(program, *(each.clone() for each in arguments))
        assert (report.fused_ops, report.kernels) == (operations, 1)
        assert [name for name, _ in report.fused] == [builder]


def test_a_value_that_cannot_be_inlined_passes_through_memory():
    report = fused(lambda: torch.cat((X * 2, Y + 1), -1).softmax(-1))
    assert (report.fused_ops, report.kernels) == (4, 2)


@pytest.mark.parametrize("shape", [(3, 70001), (5, 3, 7, 4, 99)])
def test_threads_share_long_rows_and_many_dimensions(shape):
    x = randn(*shape)
    assert fused(lambda: x[::2] * 2 + x[:1, ..., :1], exact=True).kernels == 1


def test_the_report_counts_traffic_and_gives_reasons():
    def program():
        y = X * 2 + 1
        return y.cumsum(0), X.double() + 1, X + Y

    report = fused(program)
    assert report.bytes_saved == 2 * X.nbytes
    text = str(report)
    assert text.startswith("2 operations fused into 1 kernels")
    for line in (
        "elementwise: mul, add",
        "cumsum: it has no fused form",
        "add: torch.float64 is not supported",
        "add: nothing next to it fuses",
    ):
        assert f"1 x {line}" in text


def test_small_tensors_pass_straight_through():
    with settings.override(fusion_min_elements=X.numel() + 1):
        report = compared(chains.gelu, X)
    assert report.fused_ops == 0
    assert report.unfused["tanh", "its tensors are small"] == 1
    with settings.override(fusion_min_elements=X.numel()):
        assert fused(chains.gelu, X).fused_ops == 9


WEIGHT, MASK = randn(70, 70, seed=3) / 8, Y > 0


@pytest.mark.parametrize(
    ("program", "operations", "kernels"),
    [
        (lambda x: F.linear(x, WEIGHT), 1, 1),
        (lambda x: F.gelu(F.linear(x[None], WEIGHT, GAIN)) + Y, 3, 1),
        (lambda x: chains.gelu(torch.mm(x, WEIGHT)), 10, 1),
        (lambda x: torch.addmm(GAIN, x, WEIGHT).masked_fill(MASK, 0.5), 2, 1),
        (lambda x: F.silu(x @ WEIGHT) * (x @ WEIGHT.T), 4, 2),
        (lambda x: ((y := F.linear(x, WEIGHT)), y * 2 + 1), 3, 2),
    ],
)
def test_a_product_takes_its_epilogue(program, operations, kernels):
    for seed in range(3):
        report = fused(program, randn(37, 70, seed=seed))
    assert (report.fused_ops, report.kernels) == (operations, kernels)


def test_a_product_rounds_before_its_epilogue(monkeypatch):
    monkeypatch.setattr(products, "_NATIVE", {})
    x, weight = X.round().bfloat16(), (WEIGHT * 64).round().bfloat16()
    assert fused(lambda: F.linear(x, weight) * 1.3 + 256 - 256, exact=True).kernels == 1


def test_changed_weights_are_never_stale():
    weight = WEIGHT.clone()
    for _ in range(4):
        weight.data.mul_(0.5)
        assert fused(F.linear, X, weight).kernels == 1


PADDING = (torch.arange(19) < torch.tensor([[19], [6]]))[:, None, None]


@pytest.mark.parametrize(
    ("key_heads", "options", "kernels"),
    [
        (4, {}, 1),
        (4, {"scale": 0.3, "attn_mask": PADDING.expand(2, 1, 19, 19)}, 1),
        (2, {"is_causal": True, "enable_gqa": True}, 1),
        (4, {"attn_mask": PADDING.flip(-1)}, 0),
        (4, {"attn_mask": randn(19, 19)}, 0),
    ],
)
def test_attention_takes_our_kernel_where_it_can(key_heads, options, kernels):
    for seed in range(3):
        query = randn(2, 19, 4, 16, seed=seed).transpose(1, 2)
        key, value = (randn(2, key_heads, 19, 16, seed=seed + n) for n in (3, 6))
        for each in (query, query.contiguous()):
            report = compared(
                lambda *qkv: F.scaled_dot_product_attention(*qkv, **options), each, key, value
            )
            assert report.kernels == kernels


def test_repeated_launches_follow_inputs_that_stop_aliasing():
    def program(a, b):
        return a * 2 + b

    for _ in range(3):
        fused(program, X[:10], X[5:15], exact=True)
    fused(program, X[:10], Y[5:15], exact=True)
    fused(program, X[:10], X[7:17], exact=True)


def test_deferred_launches_share_memory_without_clashing():
    def program(x):
        kept = []
        for layer in range(6):
            x = F.layer_norm(x + F.linear(x, WEIGHT).relu() @ WEIGHT, (70,))
            kept += [x, x.sum(0)][: layer % 3]
        return kept

    for seed in range(4):
        assert fused(program, randn(37, 70, seed=seed)).kernels == 18


def test_torch_compile_runs_on_the_same_builders():
    from braze.fusion.dynamo import backend

    compiled = torch.compile(chains.rms_norm, backend=backend)
    with braze.runtime.profile() as times:
        assert_same(compiled(X, Y, GAIN), chains.rms_norm(X, Y, GAIN))
    assert list(times) == ["fused"]
    with braze.fuse() as report:
        result = compiled(X * 2, Y, GAIN)
    assert_same(result, chains.rms_norm(X * 2, Y, GAIN))
    assert report.fused_ops >= 7
