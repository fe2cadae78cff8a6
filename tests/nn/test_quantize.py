"""`braze.quantize` against the layers that it replaces."""

import copy
import io

import pytest
import torch
from torch import nn

import braze
from braze import settings
from braze.errors import ArgumentError, ArgumentTypeError, BrazeWarning, StateError
from braze.nn import Linear


def make_model():
    torch.manual_seed(0)
    shared = nn.Linear(70, 70)
    return nn.Sequential(shared, nn.GELU(), nn.Sequential(shared), nn.Linear(70, 9, bias=False))


def error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


X = torch.randn(3, 11, 70, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize(("format", "limit"), [("int8", 0.03), ("int4", 0.2)])
def test_layers_are_swapped_in_place_and_stay_close(format, limit):
    model = make_model()
    with torch.no_grad():
        expected = model(X)
        assert braze.quantize(model, format) is model
        assert 0 < error(model(X), expected) < limit
    assert [type(model[0]), type(model[3])] == [Linear, Linear]
    assert model[0] is model[2][0]
    assert f"format={format}" in repr(model)


@torch.inference_mode()
def test_quantised_layers_fuse_and_each_keeps_its_own_weight():
    layers = [braze.quantize(nn.Linear(70, 70), format) for format in ["int8"] * 4 + ["int4"]]
    for layer in layers:
        with settings.override(fusion_min_elements=0), braze.fuse() as report:
            result = layer(X).relu()
        assert list(report.fused) == [("matmul", ("linear", "relu"))]
        torch.testing.assert_close(result, layer(X).relu())


@torch.no_grad()
def test_a_quantised_model_copies_saves_loads_and_converts():
    model = braze.quantize(make_model())
    expected = model(X)
    assert torch.equal(copy.deepcopy(model)(X), expected)
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    file.seek(0)
    plain = make_model()
    plain.load_state_dict(torch.load(file))
    assert error(plain(X), expected) < 0.03
    plain[3].weight.neg_()
    model.load_state_dict(plain.state_dict())
    assert error(model(X), -expected) < 0.03
    assert model.bfloat16()[0].weight.dtype == model(X.bfloat16()).dtype == torch.bfloat16


def test_gradients_reach_the_input():
    model, x = braze.quantize(make_model()), X.clone().requires_grad_()
    ours, exact = (torch.autograd.grad(each(x).sum(), x)[0] for each in (model, make_model()))
    assert error(ours, exact) < 0.03


@torch.no_grad()
def test_a_parent_that_reads_weights_itself_still_works():
    layer = nn.TransformerEncoderLayer(70, 2, 70, batch_first=True).eval()
    expected = layer(X)
    with pytest.warns(BrazeWarning, match="NonDynamicallyQuantizableLinear"):
        braze.quantize(layer)
    assert error(layer(X), expected) < 0.03
    with pytest.warns(BrazeWarning, match="unpacks"):
        assert layer.linear1.weight.T.shape == (70, 70)
    with pytest.raises(StateError, match="cannot be changed"):
        layer.linear1.weight.zero_()


def test_bad_arguments_leave_the_model_as_it_was():
    model = make_model()
    with pytest.raises(ArgumentError, match="format is 'int3'"):
        braze.quantize(model, "int3")
    with pytest.raises(ArgumentTypeError, match="not str"):
        braze.quantize("model")
    with pytest.raises(ArgumentError, match=r"4\.weight has no values"):
        braze.quantize(model.append(nn.Linear(2, 2, device="meta")))
    assert type(model[0]) is nn.Linear
