"""`braze.quantize` against the layers that it replaces."""

import copy
import io
import mmap
import warnings
import weakref

import pytest
import torch
from torch import nn

import braze
from braze import settings
from braze.errors import ArgumentError, ArgumentTypeError, BrazeWarning
from braze.nn import Linear, quantization_report
from tests.nn.models import IDS, X, error, make_gpt2, make_model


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
        assert error(X @ layer.linear1.weight.T + layer.linear1.bias, layer.linear1(X)) < 0.03


def test_bad_arguments_leave_the_model_as_it_was():
    model = make_model()
    with pytest.raises(ArgumentError, match="format is 'int0'"):
        braze.quantize(model, "int0")
    with pytest.raises(ArgumentError, match="format is 'none'"):
        braze.quantize(model, "none")
    with pytest.raises(ArgumentTypeError, match="not str"):
        braze.quantize("model")
    with pytest.raises(ArgumentTypeError, match="filter_fn must be a function"):
        braze.quantize(model, "int8", ["0"])
    with pytest.raises(ArgumentError, match=r"4\.weight has no values"):
        braze.quantize(model.append(nn.Linear(2, 2, device="meta")))
    assert type(model[0]) is nn.Linear


def test_a_quantised_layer_is_a_linear_layer_with_the_same_parameters():
    model = make_model()
    model[3].weight.requires_grad = False
    before = [(name, x.shape, x.requires_grad) for name, x in model.named_parameters()]
    braze.quantize(model)
    assert isinstance(model[0], nn.Linear)
    assert isinstance(model[0].weight, nn.Parameter)
    assert [(name, x.shape, x.requires_grad) for name, x in model.named_parameters()] == before


@torch.no_grad()
def test_gpt2_is_converted_whole_and_frees_its_weights():
    model = make_gpt2()
    expected, nbytes = model(IDS).logits, sum(x.nbytes for x in model.parameters())
    attention = model.transformer.h[0].attn.c_attn
    kind, old = type(attention), weakref.ref(attention.weight)
    with warnings.catch_warnings(action="error", category=BrazeWarning):
        braze.quantize(model)
    assert 0 < error(model(IDS).logits, expected) < 0.03
    assert old() is None
    assert isinstance(attention, kind)
    assert attention.weight.shape == (70, 210)
    assert repr(model).count("format=int8") == 5
    report = quantization_report(model)
    assert len(report.converted) == 5
    assert list(report.skipped) == ["transformer.wte", "transformer.wpe"]
    assert report.nbytes < nbytes
    with settings.override(fusion_min_elements=0), braze.fuse() as fused:
        result = attention(X).relu()
    torch.testing.assert_close(result, attention(X).relu())
    assert list(fused.fused) == [("matmul", ("linear", "relu"))]


def test_the_pages_of_a_mapped_weight_are_given_back_unless_it_is_in_use(tmp_path, monkeypatch):
    from safetensors.torch import load_file, save_file

    model, given_back = nn.Sequential(nn.Linear(70, 700), nn.Linear(70, 700)), []
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    model.load_state_dict(load_file(tmp_path / "model.safetensors"), assign=True)
    start, kept = model[0].weight.data_ptr(), model[1].weight
    monkeypatch.setattr("braze.nn.convert.page_out", given_back.append)
    braze.quantize(model)
    (pages,) = given_back
    assert start <= pages.start < pages.stop <= start + kept.nbytes
    assert len(pages) > kept.nbytes - 2 * mmap.PAGESIZE


def test_layers_that_share_a_weight_share_the_packed_one():
    model = nn.Sequential(nn.Linear(70, 70), nn.Linear(70, 70))
    model[1].weight = model[0].weight
    for each in (braze.quantize(model), copy.deepcopy(model), model.half()):
        assert each[0].weight is each[1].weight


def test_a_filter_chooses_layers():
    model = make_model()
    with warnings.catch_warnings(action="error", category=BrazeWarning):
        braze.quantize(model, "int4", filter_fn=lambda layer, name: name == "3")
        assert quantization_report(model).skipped == {"0": "not chosen"}
        braze.quantize(model, "int8", lambda layer, name: layer.out_features == 70)
    assert quantization_report(model).converted == {"0": "int8", "3": "int4"}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (nn.GELU, "0 of 0 layers"),
        (lambda: nn.Sequential(nn.Conv2d(9, 9, 3), nn.Linear(9, 2)), "so few channels.*: 0"),
        (lambda: nn.Sequential(nn.Conv2d(32, 32, 3)), "convolutions=True.*: 0"),
        (lambda: nn.Sequential(nn.Conv3d(9, 9, 3)), "Conv3d is not a linear.*: 0"),
        (lambda: nn.utils.spectral_norm(nn.Linear(4, 4)), "not a plain parameter"),
        (lambda: nn.LazyLinear(4), "LazyLinear is a subclass"),
        (lambda: braze.quantize(nn.Linear(4, 4), "int4"), "int4: the model itself"),
    ],
)
def test_what_is_left_is_reported_each_time(make, message):
    for model in (make(), make()):
        with pytest.warns(BrazeWarning, match=message):
            braze.quantize(model)


@torch.no_grad()
def test_tying_weights_again_gives_the_head_the_embedding():
    model = braze.quantize(make_gpt2())
    quantised = model(IDS).logits
    model.tie_weights()
    assert model.lm_head.weight is model.transformer.wte.weight
    assert repr(model).count("format=int8") == 4
    assert "replaced" in quantization_report(model).skipped["lm_head"]
    tied = model(IDS).logits
    model.load_state_dict(model.state_dict())
    assert torch.equal(copy.deepcopy(model).float()(IDS).logits, tied)
    assert torch.equal(braze.quantize(model)(IDS).logits, quantised)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_autocast_is_honoured(dtype, mode):
    model, plain = braze.quantize(make_model()), make_model()
    with mode(), torch.autocast("cpu", dtype):
        actual, expected = model(X), plain(X)
    assert actual.dtype == expected.dtype == dtype
    assert error(actual.float(), expected.float()) < 0.03
