"""Quantised convolutions: which layers they are, their results, and how they are stored."""

import copy
import io

import numpy as np
import pytest
import torch
from torch import nn

import braze
from braze.nn import quantization_report
from tests.fusion.oracle import randn


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Conv2d(3, 33, 3),
        nn.Conv2d(33, 64, 3, 2, 1),
        nn.Conv2d(64, 64, 3, groups=64),
        nn.Conv2d(64, 64, (1, 5), padding="same", groups=2),
        nn.Conv2d(64, 40, 3, padding=1, padding_mode="reflect"),
        nn.Flatten(2),
        nn.Conv1d(40, 32, 4),
    ).eval()


def quantized(seed=0):
    return braze.quantize(network(seed), convolutions=True)


def error(actual, expected):
    return torch.dist(actual, expected) / expected.norm()


X = randn(2, 3, 17, 20)


def test_convolutions_are_quantised_only_on_request():
    with pytest.warns(braze.errors.BrazeWarning, match="0 of 6"):
        braze.quantize(network())
    report = quantization_report(quantized())
    assert report.converted == dict.fromkeys("136", "int8")
    assert "few channels" in report.skipped["0"]
    assert "few channels" in report.skipped["2"]
    assert "padding" in report.skipped["4"]


@pytest.mark.filterwarnings("error::braze.errors.BrazeWarning")
@torch.inference_mode()
def test_fused_and_unfused_results_are_near_those_of_floats():
    fast, expected = braze.fuse(network(), quantization="int8"), network()(X)
    for _ in range(3):
        with braze.fuse() as report:
            result = fast(X)
        assert 1e-4 < error(result, expected) < 0.02
    assert report.fused["convolution", ("quantized_conv",)] == 3
    assert 1e-4 < error(fast.module(X), expected) < 0.02


@torch.inference_mode()
def test_channels_stay_last():
    x = X.to(memory_format=torch.channels_last)
    result, expected = braze.fuse(quantized()[:2])(x), network()[:2](x)
    assert result.stride() == expected.stride()
    assert error(result, expected) < 0.02


def layers():
    """A quantised layer that has run, and a plain one with the same values."""
    layer, plain = quantized()[1], network()[1]
    plain.load_state_dict(layer.state_dict())
    layer(randn(1, 33, 5, 5))
    return layer, plain


@pytest.mark.filterwarnings("ignore:a quantised weight was used outside")
@pytest.mark.parametrize(
    ("name", "change", "is_int8"),
    [
        ("stride", lambda _: 1, True),
        ("padding", lambda _: [2], True),
        ("dilation", lambda _: (np.int64(2), 1), True),
        ("groups", np.int64, True),
        ("weight", lambda w: nn.Parameter(w.view(64, 33, 1, 9)), True),
        ("weight", lambda w: nn.Parameter(w[:, :, 1:]), False),
        ("weight", lambda w: nn.Parameter(w.transpose(2, 3)), False),
        ("padding_mode", lambda _: "circular", False),
    ],
)
@torch.no_grad()
def test_a_layer_follows_later_changes_to_its_attributes(name, change, is_int8):
    (layer, plain), x = layers(), randn(2, 33, 9, 9)
    for each in (layer, plain):
        setattr(each, name, change(getattr(each, name)))
    for each in (layer, braze.fuse(layer)):
        low, high = (1e-4, 0.02) if is_int8 else (0, 1e-5)
        assert low <= error(each(x), plain(x)) < high


@pytest.mark.filterwarnings("ignore:a quantised weight was used outside")
@torch.no_grad()
def test_a_pruned_layer_runs_and_its_state_dict_loads():
    (layer, plain), x = layers(), randn(2, 33, 9, 9)
    for each in (layer, plain):
        each.weight.data, each.bias.data = each.weight.data[:40], each.bias.data[:40]
    torch.testing.assert_close(layer(x), plain(x))
    small = braze.quantize(nn.Conv2d(33, 40, 3, 2, 1), convolutions=True)
    small.load_state_dict(layer.state_dict())
    assert error(small(x), plain(x)) < 0.02


@pytest.mark.parametrize(
    ("shape", "changes"),
    [
        ((1, 32, 5, 5), {}),
        ((1, 33, 0, 5), {}),
        ((1, 33, 2, 5), {"padding": 0}),
        ((1, 33, 5, 5), {"padding": "same"}),
        ((1, 33, 5, 5), {"bias": nn.Parameter(torch.ones(1))}),
    ],
)
@torch.no_grad()
def test_errors_are_eager_pytorch_s(shape, changes):
    (layer, plain), messages = layers(), set()
    for name, value in changes.items():
        for each in (layer, plain):
            setattr(each, name, value)
    for each in (plain, layer, braze.fuse(layer)):
        with pytest.raises(RuntimeError) as raised:
            each(torch.ones(shape))
        messages.add(str(raised.value))
    assert len(messages) == 1


def pickled(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@torch.no_grad()
def test_copies_and_state_dicts_keep_the_codes():
    model, other, plain = quantized(), quantized(seed=1), network(seed=1)
    expected, state = model(X), pickled(model.state_dict())
    other(X)
    other.load_state_dict(state)
    for each in (other, copy.deepcopy(model), pickled(model)):
        assert torch.equal(each(X), expected)
    plain.load_state_dict(state)
    assert error(plain(X), expected) < 0.02
    other.load_state_dict(network(seed=2).state_dict())
    assert torch.equal(other(X), quantized(seed=2)(X))


@pytest.mark.filterwarnings("ignore::braze.errors.BrazeWarning")
def test_gradients_and_writes_use_the_unpacked_weight():
    layer, plain, x = quantized()[1], network()[1], randn(1, 33, 5, 5)
    plain.load_state_dict(layer.state_dict())
    for each in (layer, plain):
        each(x).square().sum().backward()
    torch.testing.assert_close(layer.weight.grad, plain.weight.grad)
    with torch.no_grad():
        layer(x)
        for each in (layer, plain):
            each.weight[0] += 1
        torch.testing.assert_close(braze.fuse(layer)(x), plain(x))


@pytest.mark.filterwarnings("ignore::braze.errors.BrazeWarning", "ignore::DeprecationWarning")
@torch.no_grad()
def test_a_trace_records_the_convolution():
    (layer, plain), x = layers(), randn(2, 33, 9, 9)
    traced = torch.jit.trace(layer, torch.zeros_like(x))
    torch.testing.assert_close(traced(x), plain(x))
