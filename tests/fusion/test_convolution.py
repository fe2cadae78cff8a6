"""Convolution and pooling under fusion, against eager PyTorch."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import braze
from braze import runtime
from tests.fusion.oracle import assert_same, compared, fused, randn


def filters(*shape):
    return randn(*shape, seed=1) / math.prod(shape[1:]) ** 0.5


def taken(report):
    return [names for (builder, names), n in report.fused.items() if builder == "convolution"]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("image", "weight", "options"),
    [
        ((2, 5, 9, 11), (7, 5, 3, 3), {"padding": 1}),
        ((1, 3, 30, 45), (9, 3, 14, 14), {"stride": 14}),
        ((1, 4, 9, 20), (8, 2, 2, 4), {"padding": "same", "dilation": (3, 1), "groups": 2}),
        ((3, 6, 8, 8), (6, 1, 5, 5), {"padding": [2], "stride": (2, 1), "groups": 6}),
        ((2, 9, 1, 1), (5, 9, 1, 1), {"padding": "valid"}),
        ((1, 1, 4, 1), (1, 1, 1, 1), {"padding": 2}),
        ((2, 8, 50), (6, 8, 3), {"stride": 2, "padding": 1}),
        ((1, 1, 200), (16, 1, 10), {"stride": 5}),
    ],
)
def test_a_convolution_gives_eager_results(image, weight, options):
    convolve = F.conv2d if len(image) == 4 else F.conv1d
    report = fused(partial(convolve, **options), randn(*image), filters(*weight), randn(weight[0]))
    assert len(taken(report)) == 1


@pytest.mark.parametrize("groups", [1, 4])
def test_nan_and_infinity_reach_only_their_windows(groups):
    x = randn(1, 4, 7, 7)
    x[0, 0, 2, 6], x[0, 3, 6, 0] = math.nan, math.inf
    convolve = partial(F.conv2d, padding=1, groups=groups)
    assert taken(fused(convolve, x, filters(4, 4 // groups, 3, 3), randn(4)))


@pytest.mark.parametrize(
    "pool",
    [
        nn.MaxPool2d(3, 2, 1),
        nn.MaxPool2d(2),
        nn.MaxPool2d((3, 2), (2, 3), 1, ceil_mode=True),
        nn.MaxPool2d(2, 1, dilation=(2, 3)),
        lambda x: torch.max_pool2d(x, 2),
    ],
)
def test_max_pooling_is_exact(pool):
    x = randn(2, 3, 10, 41).round()  # Zeros of both signs tie.
    x[0, 0, 3, 3], x[1, 2, :4] = math.nan, -math.inf
    assert taken(fused(pool, x, exact=True)) == [("max_pool2d",)]


@pytest.mark.parametrize(
    ("image", "pad"),
    [((2, 4, 6, 7), (0, 1, 2, 0)), ((2, 4, 6, 7), (0, 0)), ((2, 4, 9), (3, 0))],
)
def test_a_convolution_takes_over_zero_padding(image, pad):
    convolve = partial(F.conv2d if len(image) == 4 else F.conv1d, stride=2, padding=1)
    x, weights = randn(*image), (filters(5, 4, *[3] * (len(image) - 2)), randn(5))
    (names,) = taken(fused(lambda: convolve(F.pad(x, pad), *weights)))
    assert names[0] == "pad"
    for program in (
        lambda: (padded := F.pad(x, pad), convolve(padded, *weights)),
        lambda: convolve(F.pad(x, pad)[..., 1:], *weights),
        lambda: convolve(F.pad(x, pad, value=1.0), *weights),
        lambda: convolve(F.pad(x, (-1, 1)), *weights),
    ):
        assert taken(fused(program)) == [names[1:]]


def test_a_pooling_does_not_take_over_zero_padding():
    x = -randn(1, 2, 5, 5).abs()
    assert taken(fused(lambda: F.max_pool2d(F.pad(x, (1, 1, 1, 1)), 2))) == [("max_pool2d",)]


def test_global_average_pooling_is_a_reduction():
    assert fused(nn.AdaptiveAvgPool2d((1, 1)), randn(2, 3, 7, 7)).kernels == 1
    assert compared(nn.AdaptiveAvgPool2d(2), randn(2, 3, 7, 7)).kernels == 0


class Block(nn.Module):
    """ResNet's, whose shortcut comes between the last norm and the sum."""

    def __init__(self, width):
        super().__init__()
        torch.manual_seed(0)
        self.main, self.shortcut = (
            nn.Sequential(nn.Conv2d(5, width, n, 2, n // 2, bias=False), nn.BatchNorm2d(width))
            for n in (3, 1)
        )
        for tensor in (*self.main[1].parameters(), *self.main[1].buffers()):
            if tensor.is_floating_point():
                tensor.data.uniform_(0.5, 2)

    def forward(self, x):
        y = self.main(x)
        y += self.shortcut(x)
        return y.relu_()


@torch.inference_mode()
def test_a_block_is_two_kernels_at_any_size_and_reads_new_weights():
    block, x = Block(10).eval(), randn(2, 5, 12, 12)
    for _ in range(4):
        block.main[0].weight.neg_()
        block.shortcut[1].running_mean.add_(1)
        report = fused(block, x)
        assert (report.kernels, report.fused_ops) == (2, 6)
    compiled = runtime.compile_count()
    assert fused(Block(23).eval(), randn(3, 5, 7, 40)).kernels == 2
    assert runtime.compile_count() == compiled


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.bfloat16])
def test_an_epilogue_may_end_in_another_dtype(dtype):
    x, weight = randn(2, 3, 6, 7).abs().round(), randn(4, 3, 3, 3).abs().round()
    for program, name in (
        (lambda: (F.conv2d(x, weight) > 16).to(dtype), "conv2d"),
        (lambda: F.max_pool2d(x, 2).to(dtype), "max_pool2d"),
    ):
        (names,) = taken(fused(program, exact=True))
        assert names[0] == name
        assert len(names) > 1


def test_operands_broadcast_over_pixels_or_over_channels():
    def program(x, weight, gate, mask, column):
        return (F.conv2d(x, weight) * gate.sigmoid()).masked_fill(mask, 2.0) + column

    x, gate, mask = randn(2, 3, 5, 6), randn(2, 4, 1, 1), randn(5, 6) > 0
    report = fused(program, x, filters(4, 3, 1, 1), gate, mask, randn(5, 1))
    assert taken(report)
    with braze.fuse() as report:
        result = (F.conv2d(x, weight := filters(4, 3, 1, 1)) * gate).masked_fill(mask, 2.0)
    assert_same(result, (F.conv2d(x, weight) * gate).masked_fill(mask, 2.0))
    assert taken(report) == [("conv2d", "mul", "masked_fill")]


@pytest.mark.parametrize(
    ("prepare", "reason"),
    [
        (lambda x, w: (x.to(memory_format=torch.channels_last), w), "channels are last"),
        (lambda x, w: (x, w.to(memory_format=torch.channels_last)), "channels are last"),
        (lambda x, w: (x[0], w), "no batch"),
        (lambda x, w: (x.bfloat16(), w.bfloat16()), "float32"),
    ],
)
@pytest.mark.parametrize("taps", [1, 3])
def test_what_is_left_to_pytorch_says_why(prepare, reason, taps):
    report = compared(F.conv2d, *prepare(randn(2, 3, 6, 6), filters(4, 3, taps, taps)), exact=True)
    assert [why for name, why in report.unfused if name == "conv2d" and reason in why]


@pytest.mark.parametrize(
    "call",
    [
        lambda x, w: F.conv2d(x, w[:, :2]),
        lambda x, w: F.conv2d(x, w, torch.ones(3)),
        lambda x, w: F.conv2d(x, w, dilation=3),
        lambda x, w: F.conv2d(x, w, stride=0),
        lambda x, w: F.conv2d(x, w, padding=-1),
        lambda x, w: F.conv2d(x, w, padding="full"),
        lambda x, w: F.conv2d(x, w, padding="same", stride=2),
        lambda x, w: F.conv2d(x, w[:, :1], groups=3),
        lambda x, w: F.max_pool2d(x, 2, padding=2),
        lambda x, w: F.max_pool2d(x, 7),
    ],
)
def test_errors_are_eager_pytorch_s(call):
    x, weight = randn(2, 3, 6, 6), filters(4, 3, 3, 3)
    with pytest.raises(RuntimeError) as eager:
        call(x, weight)
    with braze.fuse(), pytest.raises(RuntimeError) as ours:
        call(x, weight)
    assert str(ours.value) == str(eager.value)
