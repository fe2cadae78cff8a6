"""Each rule against PyTorch's own kernel, on special values and in each kind of dtype."""

import math

import pytest
import torch
import torch.nn.functional as F

import braze
from braze import settings
from braze.fusion.rules import products
from tests.fusion.operators import CLOSE, EXACT, samples
from tests.fusion.oracle import assert_same, compared, fused, randn

F16, BF16 = torch.float16, torch.bfloat16


@pytest.mark.parametrize(
    "dtype", [torch.float32, BF16, F16, torch.int64, torch.uint8, torch.bool], ids=str
)
def test_elementwise_rules_equal_eager(dtype):
    x, y = samples(dtype, 0), samples(dtype, 1)
    rules = EXACT | CLOSE if dtype in (torch.float32, BF16) else EXACT
    valid = [name for name, rule in rules.items() if _works(rule, x, y)]
    fused_rules = []
    with settings.override(backend="reference"):
        for name in valid:
            report = compared(lambda name=name: rules[name](x.clone(), y), exact=name in EXACT)
            if report.fused_ops > 1 and not report.unfused:
                fused_rules.append(name)
    assert len(fused_rules) >= 0.8 * len(valid)

    # A dozen rules share each kernel, which saves most of the compiling.
    for first in range(0, len(fused_rules), 12):
        with braze.fuse() as report:
            copy = x.clone()
            results = {name: rules[name](copy, y) for name in fused_rules[first : first + 12]}
        assert report.fused_ops > len(results)
        assert not report.unfused
        for name, result in results.items():
            assert_same(result, rules[name](x, y), exact=name in EXACT)


def _works(rule, x, y):
    try:
        rule(x, y)
    except (RuntimeError, TypeError):
        return False
    return True


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "erf"])
def test_functions_are_accurate_over_the_whole_range(name):
    sizes = torch.logspace(-37, 38, 20011, dtype=torch.float64).float()
    x = torch.cat((sizes, -sizes))
    with braze.fuse() as report:
        result = getattr(x * 1, name)()
    assert report.kernels == 1
    expected = getattr(x.double(), name)().float()
    torch.testing.assert_close(result, expected, rtol=1e-6, atol=1e-37, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
def test_reductions_equal_eager_at_awkward_widths(dtype):
    def program(x):
        y = x * 3
        rows = (
            y.sum(-1),
            y.mean(-1),
            y.amax(-1),
            y.min(-1).values,
            y.var(-1),
            y.std(2, correction=0),
        )
        return *rows, y.softmax(-1)

    for width in (2, 7, 33, 300):
        x = randn(2, 5, width, dtype=dtype)
        x[0, 0, 1], x[0, 1, 0], x[0, 2] = math.nan, math.inf, -math.inf
        assert fused(program, x).kernels == 1


def test_integer_reductions_do_not_overflow():
    x = samples(torch.uint8, 0).repeat(3, 1)
    assert (
        fused(lambda: ((x + 1).sum(-1), (x > 9).sum(1), (x * 3).amin(1)), exact=True).kernels == 1
    )


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_a_sum_counts_every_place_of_a_broadcast_value(backend):
    with settings.override(backend=backend):
        assert fused(lambda x: (x.expand(4, 8) * 2).sum(-1), randn(4, 1)).kernels == 1


def test_variance_survives_a_large_mean():
    assert fused(lambda x: (x + 1e4).var(-1), randn(9, 5000)).kernels == 1


@pytest.mark.parametrize("scale", [1e25, 1e-25])
def test_a_deviation_survives_squares_beyond_float32(scale):
    assert fused(lambda x: (x * scale).std(-1) / scale, randn(3, 70)).kernels == 1


def test_a_bias_is_added_after_rounding_where_pytorch_does_so(monkeypatch):
    monkeypatch.setattr(products, "_NATIVE", {})
    x, weight = torch.ones(2, 3, 7, dtype=BF16), torch.zeros(9, 7, dtype=BF16)
    weight[:, 0], weight[:, 1] = 256, 1
    bias = torch.full((9,), -256, dtype=BF16)
    fused(lambda: [F.linear(rows, weight, bias) for rows in (x, x.transpose(0, 1))], exact=True)


def test_a_bias_may_have_more_dimensions_than_the_product():
    report = compared(F.linear, randn(7), randn(9, 7), randn(1, 9))
    assert [name for name, _ in report.unfused] == ["linear"]


@pytest.mark.parametrize("scale", [0.0, -1.0])
def test_causal_attention_with_a_scale_that_is_not_positive(scale):
    x = randn(2, 2, 5, 8)
    report = compared(lambda: F.scaled_dot_product_attention(x, x, x, is_causal=True, scale=scale))
    assert report.unfused["scaled_dot_product_attention", "these arguments are not supported"] == 1


def test_overlapping_windows_give_eagers_strides():
    report = compared(lambda x: [x.unfold(0, size, 1) * 2 + 1 for size in (5, 12)], randn(20))
    assert report.unfused["mul", "its windows overlap"] == 2


@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
def test_norm_calls_take_our_kernels(dtype):
    x, gain, bias = (
        randn(*shape, dtype=dtype, seed=n) for n, shape in enumerate([(5, 3, 45), [45], [45]])
    )
    assert fused(F.layer_norm, x, (45,), gain, bias).kernels == 1
    assert fused(F.layer_norm, x, (3, 45)).kernels == 1
    assert fused(F.rms_norm, x, (45,), gain, 1e-6).kernels == 1
    assert fused(lambda: F.log_softmax(x, -1, dtype=torch.float32)).kernels == 1


def test_batch_norm_fuses_with_what_follows_unless_it_trains():
    norm = torch.nn.BatchNorm2d(6).requires_grad_(False)
    x = randn(2, 6, 5, 9)
    with braze.fuse() as report:
        before = norm.running_mean * 2 + 1
        norm(x)
    assert report.unfused["batch_norm", "it writes to memory that exists"] == 1
    assert before.tolist() == [1] * 6
    torch.testing.assert_close(norm.running_mean, 0.1 * x.mean((0, 2, 3)))
    norm.eval()
    for images in (x, x.contiguous(memory_format=torch.channels_last)):
        report = fused(lambda images=images: F.relu(norm(images).add_(images), inplace=True))
        assert (report.fused_ops, report.kernels) == (3, 1)


@pytest.mark.parametrize(
    "program",
    [
        lambda x: x + torch.ones(4),
        lambda x: x.half().masked_fill(x > 0, 1e9),
        lambda x: (x > 0) - (x < 0),
        lambda x: x.long().mean(),
        lambda x: x.long() ** -1,
        lambda x: x.long().add_(0.5),
        lambda x: x.sum(2),
        lambda x: x.view(7),
        lambda x: x.T.view(-1),
        lambda x: x[3],
        lambda x: torch.cat((x, x.T)),
        lambda x: F.linear(x, torch.ones(2, 4)),
        lambda x: x @ torch.ones(5, 2).half(),
        lambda x: F.layer_norm(x, (4,)),
        lambda x: x[0].add_(x),
    ],
)
def test_an_error_is_pytorchs_own_and_comes_at_its_line(program):
    x = randn(3, 5)
    with pytest.raises((RuntimeError, IndexError)) as eager:
        program(x * 2)
    with braze.fuse():
        pending = x * 2
        assert type(pending) is not torch.Tensor
        with pytest.raises(eager.type) as deferred:
            program(pending)
    assert str(deferred.value) == str(eager.value)
